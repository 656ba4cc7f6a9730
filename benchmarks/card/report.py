"""The state as one markdown page, which a user can attach to a bug."""

import re
from collections import defaultdict

from benchmarks.card.options import STAGES, Options
from benchmarks.card.stage import REMEDIES
from benchmarks.card.stages import feature_stage, plan_for
from benchmarks.card.staging import tally
from benchmarks.card.state import UNLISTED, Attempt, Record, State
from benchmarks.card.tile_choice import LEAST_GAIN, Trial, winners
from benchmarks.features import FEATURES
from benchmarks.features.report import feature_tables
from benchmarks.floor import floors
from benchmarks.protocol import COLD_START, VIRTUAL_GPU, Figures
from benchmarks.report import number, rates, table, tables
from benchmarks.shapes import SHAPES
from benchmarks.workloads import WORKLOADS
from prong.kernels.cards import Card, Tuning
from prong.kernels.tiles import Tile

_ORDER = ("facts", "prepare", *STAGES)
_NO_CLOCK = (
    "**This ran on the virtual GPU, which has no clock. The report gives no times, and none in "
    "its logs or in `state.json` is a speed.**"
)
# For each kind of failure in a stage.
_MOST_NAMES, _MOST_TAILS = 20, 4
# The table that the virtual GPU prints at exit.
_COUNTS = re.compile(r"^kernel +launches .*(?:\n\w+(?: +[\d,]+)+$)+", re.MULTILINE)


def markdown(options: Options, state: State) -> str:
    has_clock = state.facts.get("device") != VIRTUAL_GPU
    blocks = [f"# Prong on {state.facts.get('device', 'an unknown card')}: {options.shape}"]
    blocks += [] if has_clock else [_NO_CLOCK]
    blocks += [summary(state), _facts(state), "## Stages", _stages(state, has_clock)]
    sections = {
        "Failures": _failures(state),
        "Skipped": _skipped(state),
        "Times" if has_clock else "Workloads": _times(options, state),
        "Features": _features(options, state),
        "Profile by kernel": _profile(state) if has_clock else _counts(state),
        "Tuning": _tuning(state) if has_clock else [],
        "Sweep of tiles": _sweep(options, state, has_clock),
    }
    for title, parts in sections.items():
        blocks += [f"## {title}", *parts] if parts else []
    return "\n\n".join(blocks) + "\n"


def summary(state: State) -> str:
    failed = [name for name, record in _records(state).items() if record.has_failures()]
    parts = [f"FAILED: {', '.join(failed)}." if failed else "Nothing has failed."]
    if any(trial.mismatches for trial in trials_of(state)):
        parts.append("SOME TILES GAVE OTHER BITS THAN THE DEFAULT: see the sweep's failures.")
    if state.remaining:
        parts.append(f"Work remains ({', '.join(state.remaining)}): run the same command again.")
    else:
        parts.append("No work remains.")
    return " ".join(parts)


def trials_of(state: State) -> list[Trial]:
    """The first of each problem, so that a retry cannot clear a tile that gave other bits."""
    units = state.records["sweep"].units.values() if "sweep" in state.records else ()
    firsts = (next((each.figures for each in tries if each.figures), None) for tries in units)
    return [Trial.from_figures(figures) for figures in firsts if figures]


def tunings_of(state: State) -> dict[Card, Tuning]:
    found = _figures(state, "tuning").values()
    return {Card.named(each["card"]): Tuning(**each["tuning"]) for each in found}


def _records(state: State) -> dict[str, Record]:
    return {name: state.records[name] for name in _ORDER if name in state.records}


def _facts(state: State) -> str:
    facts, lines = state.facts, {}
    if "device" in facts:
        lines["Card"] = (
            f"{facts['device']}, sm_{facts['capability']}, {facts['memory'] / 2**30:.0f} GiB, "
            f"{facts['multiprocessors']} multiprocessors"
        )
    if "driver" in facts:
        versions = facts["versions"] | _figures(state, "vllm").get("versions", {})
        settings = (f"`{name}={value!s:.80}`" for name, value in facts["settings"].items())
        lines["Driver"] = facts["driver"]
        lines["Host"] = f"{facts['cores']} cores, {facts['host_memory'] / 2**30:.0f} GiB"
        lines["Versions"] = ", ".join(f"{name} {version}" for name, version in versions.items())
        lines["Settings"] = ", ".join(settings) or "the defaults"
    stages_by_source = defaultdict(list)
    for name, record in _records(state).items():
        for source in record.sources:
            stages_by_source[source].append(name)
    lines["Commit"] = "; ".join(
        source if len(stages_by_source) == 1 else f"{source} for {', '.join(names)}"
        for source, names in stages_by_source.items()
    )
    return "\n".join(f"- **{label}:** {text}" for label, text in lines.items())


def _stages(state: State, has_clock: bool) -> str:
    rows = [["Stage", "Outcome", "Units", "Seconds"]]
    for name, record in _records(state).items():
        units = tally(record) if record.sources and UNLISTED not in record.units else ""
        rows.append([name, _outcome(name, record, state), units, f"{record.seconds:.0f}"])
    return table([row if has_clock else row[:-1] for row in rows], "---")


def _outcome(name: str, record: Record, state: State) -> str:
    is_open = name in state.remaining or not all(record.units.values())
    if record.has_failures():
        return "**FAILED**" + ", and unfinished" * is_open
    if record.absent and is_open:
        return f"not run: {record.absent}"
    if is_open:
        return "unfinished" if record.sources else "not run"
    remedies = sorted({attempt.remedy for attempt in record.passed().values()} - {""})
    return f"passed {' or '.join(remedies)}, as the job needed" if remedies else "passed"


def _failures(state: State) -> list[str]:
    blocks = []
    for name, record in _records(state).items():
        alike: dict[str, dict[str, str]] = defaultdict(dict)
        for unit, tries in record.failed().items():
            alike[_story(tries, name in state.remaining)][unit] = tries[0].tail
        if after := record.aftermath:
            alike[f"It {after.problem}."]["between units"] = after.tail
        for story, tails in alike.items():
            units = [f"- `{unit}`" for unit in tails][:_MOST_NAMES]
            units += [f"- and {len(tails) - len(units)} more"] if len(tails) > len(units) else []
            blocks += [f"### {name}: {len(tails)} failed", story, "\n".join(units)]
            firsts = {tail: unit for unit, tail in reversed(tails.items()) if tail}
            for tail, unit in list(reversed(firsts.items()))[:_MOST_TAILS]:
                blocks += [f"The log of `{unit}` ends:", _verbatim(tail)]
    return blocks


def _skipped(state: State) -> list[str]:
    alike = defaultdict(list)
    for name, record in _records(state).items():
        for unit, attempt in record.passed().items():
            if "skipped" in attempt.figures:
                alike[name, attempt.figures["skipped"]].append(unit)
    lines = (
        f"- {name}: `{first}`{f' and {len(more)} more' if more else ''}, since {reason}"
        for (name, reason), (first, *more) in alike.items()
    )
    return ["\n".join(lines)] if alike else []


def _story(tries: list[Attempt], may_go_on: bool) -> str:
    """The cause, and the attempts that name it."""
    steps = " ".join(
        f"{(each.remedy or 'as it is').capitalize()}: {each.problem or 'passed'}." for each in tries
    )
    if not tries[-1].problem:
        return f"**Cause: {REMEDIES[tries[-1].remedy].cause}.** {steps}"
    if len(tries) == 1:
        return steps
    cleared = (REMEDIES[each.remedy].cause for each in tries[1:])
    return f"**Cause: not {', nor '.join(cleared)}{', so far' * may_go_on}.** {steps}"


def _verbatim(text: str) -> str:
    """Indented, since a log may hold any fence."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _attempts(state: State, stage: str) -> dict[str, Attempt]:
    record = state.records.get(stage)
    return {**record.extras, **record.passed()} if record else {}


def _figures(state: State, stage: str) -> Figures:
    return {name: attempt.figures for name, attempt in _attempts(state, stage).items()}


def _remedies(state: State, stage: str) -> list[str]:
    names = defaultdict(list)
    for name, attempt in _attempts(state, stage).items():
        if attempt.remedy and (name == COLD_START or name in state.records[stage].units):
            names[attempt.remedy].append(f"`{name}`")
    return [f"**Prong ran {remedy}:** {', '.join(each)}." for remedy, each in names.items()]


def _times(options: Options, state: State) -> list[str]:
    systems = {"prong": _figures(state, "times"), "vllm": _figures(state, "vllm")}
    if not any(systems.values()):
        return []
    hardware, plan = _figures(state, "floor"), plan_for(options, list(WORKLOADS))
    conditions = f"Scale {plan.scale:g}, best of {plan.repeats}, with speculation off unless named."
    floor: Figures = dict.fromkeys((COLD_START, *WORKLOADS))
    if "machine" in hardware:
        floor = floors(plan, SHAPES[options.shape], hardware)
        conditions += f" {rates(hardware['machine'])}"
    results = {"machine": {"device": state.facts.get("device")}, "floor": floor, **systems}
    return [conditions, *_remedies(state, "times"), *tables(results)]


def _features(options: Options, state: State) -> list[str]:
    results = {"shape": options.shape, "acceptance": options.acceptance, "machine": state.facts}
    for system, plain in (("prong", "times"), ("vllm", "vllm")):
        stages = (plain, *(feature_stage(name, system) for name in FEATURES))
        results[system] = {k: v for stage in stages for k, v in _figures(state, stage).items()}
    remedies = [line for name in FEATURES for line in _remedies(state, name)]
    return [*remedies, *feature_tables(results)]


def _profile(state: State) -> list[str]:
    profiles = _figures(state, "profile")
    if not any(each["kernels"] for each in profiles.values()):
        return []
    columns = [each["kernels"] | {"idle": each["idle"]} for each in profiles.values()]
    kernels = {kernel for column in columns for kernel in column}
    rows = [["Milliseconds", *(f"`{name}`" for name in profiles)]]
    for kernel in sorted(kernels, key=lambda k: -sum(column.get(k, 0) for column in columns)):
        rows.append([f"`{kernel}`", *(number(column.get(kernel)) for column in columns)])
    rows.append(["All", *(number(sum(column.values())) for column in columns)])
    method = (
        "One wave of each workload's jobs, under the profiler, which adds to `idle`. A kernel "
        "counts from the end of the one before it. `state.json` splits the heaviest by grid."
    )
    return [method, *_remedies(state, "profile"), table(rows)]


def _counts(state: State) -> list[str]:
    record = state.records.get("profile")
    counts = record and _COUNTS.search(record.last_lines)
    if not counts:
        return []
    method = "Counts of work in the stage's last process, which docs/virtual-gpu.md explains."
    rows = [line.split() for line in counts[0].splitlines()]
    return [method, table([rows[0], *([f"`{name}`", *cells] for name, *cells in rows[1:])])]


def _tuning(state: State) -> list[str]:
    found = _figures(state, "tuning").get("tuning")
    if not found:
        return []
    rows = [["Field", "Each value's time, as a share of the first's", "Chosen"]]
    for field, shares in found["shares"].items():
        cells = ", ".join(f"{value}: {share:.3f}" for value, share in shares)
        rows.append([f"`{field}`", cells, str(found["tuning"][field])])
    return [table(rows, "---")]


def _sweep(options: Options, state: State, has_clock: bool) -> list[str]:
    trials = trials_of(state)
    if not trials:
        return []
    won = winners(trials) if has_clock else {}
    rows = [["Matmul", "Same bits", "Other bits", "Default", "µs", "Fastest", "µs", "Chosen", "µs"]]
    for problem, default, times, mismatches in trials:
        name = f"{problem.form}{' gated' * problem.gated}, {problem.rows} x {problem.columns}"
        row = [name, str(len(times)), f"**{len(mismatches)}**" if mismatches else "0"]
        for tile in (default, min(times, key=times.__getitem__, default=None), won.get(problem)):
            row += [_tile(tile), number(times.get(tile))] if tile else ["-", "-"]
        rows.append(row)
    key = (
        "A matmul is rows x columns. A tile is rows x columns x depth, its warps, its stages, and "
        "T if the weights are the left operand."
    )
    if not has_clock:
        return [f"{key} With no clock, no tile wins.", table([row[:4] for row in rows])]
    result = (
        f"{len(set(won.values()))} tiles beat the default by {LEAST_GAIN:.0%} or more, on "
        f"{len(won)} of {len(trials)} matmuls. "
    )
    if options.is_rehearsal:
        return [f"{key} {result}A rehearsal leaves the table as it is.", table(rows)]
    return [f"{key} {result}`tiles.json` is the new `kernels/tiles.json`.", table(rows)]


def _tile(tile: Tile) -> str:
    sizes = f"{tile.rows}x{tile.columns}x{tile.depth}"
    return f"{sizes} w{tile.warps} s{tile.stages}{' T' * tile.swapped}"
