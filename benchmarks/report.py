"""A run's results as a markdown page and a chart."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.protocol import SPECULATING, VIRTUAL_GPU, Figures, as_json
from benchmarks.workloads import WORKLOADS

_SYSTEMS = {"prong": ("Prong", "#1f6fb2"), "vllm": ("vLLM", "#e08a1e"), "floor": ("Floor", "#999")}
_LATENCIES = {"first_token_ms": "First token", "inter_token_ms": "Between tokens"}


def write_report(results: Figures, page: str, folder: Path) -> None:
    name = results["shape"]
    if (results["seed"], results["scale"]) != (0, 1):
        name += f"-seed{results['seed']}-scale{results['scale']:g}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_bytes(as_json(results))
    if has_clock(results):
        _chart(results).savefig(folder / f"{name}.png", dpi=130)
        page += f"\n![The times above]({name}.png)\n"
    (folder / f"{name}.md").write_text(page)


def markdown(results: Figures, more: Iterable[str] = ()) -> str:
    """`more` are blocks to follow the workloads' tables."""
    blocks = [f"### {_title(results)}", _conditions(results), *tables(results), *more]
    errors = (figure(results, system, "error") for system in _SYSTEMS)
    blocks += [f"Incomplete: {error}." for error in errors if error]
    return "\n\n".join(blocks) + "\n"


def tables(results: Figures) -> list[str]:
    if not has_clock(results):
        return [token_table(results, filter(WORKLOADS.__contains__, results["floor"]))]
    times = [["Seconds", "Prong", "vLLM", "Floor", "vLLM / Prong", "Prong / floor"]]
    for name in results["floor"]:
        vllm, floor = (figure(results, system, name, "seconds") for system in ("vllm", "floor"))
        for row in (name, name + SPECULATING):
            if (prong := figure(results, "prong", row, "seconds")) or row == name:
                ratios = [ratio(vllm, prong), ratio(prong, floor)]
                times.append([f"`{row}`", *map(number, (prong, vllm, floor)), *ratios])
    return [table(times), *([table(_latency_rows(results))] if "chat" in results["floor"] else [])]


def token_table(results: Figures, workloads: Iterable[str]) -> str:
    """What can be said of a run with no clock."""
    rows = [["Tokens written", "Prong", "vLLM"]]
    for name in workloads:
        counts = (figure(results, system, name, "tokens") for system in ("prong", "vllm"))
        rows.append([f"`{name}`", *(str(count or "-") for count in counts)])
    return table(rows)


def rates(machine: Figures) -> str:
    if machine["device"] == VIRTUAL_GPU:
        return "The virtual GPU has no clock, so no time is given."
    return (
        f"The floor takes {number(machine['bytes_per_second'] / 1e12)} TB/s and "
        f"{number(machine['flops'] / 1e12)} TFLOP/s, as measured in this run."
    )


def has_clock(results: Figures) -> bool:
    return results["machine"]["device"] != VIRTUAL_GPU


def _latency_rows(results: Figures) -> list[list[str]]:
    rows = [["`chat`, milliseconds", "Prong p50", "Prong p99", "vLLM p50", "vLLM p99"]]
    for key, label in _LATENCIES.items():
        paths = [(system, "chat", key, p) for system in ("prong", "vllm") for p in ("p50", "p99")]
        rows.append([label, *(number(figure(results, *path)) for path in paths)])
    return rows


def _chart(results: Figures) -> Any:
    """Dots, since on a logarithmic axis the length of a bar means nothing."""
    from matplotlib.figure import Figure  # Slow to import, and only charts need it.

    names = list(results["floor"])
    chart = Figure(figsize=(8, 1.8 + 0.5 * len(names)), layout="constrained")
    axes = chart.subplots()
    for slot, (system, (label, colour)) in enumerate(_SYSTEMS.items()):
        times = (figure(results, system, name, "seconds") for name in names)
        points = [(took, row + 0.25 * (slot - 1)) for row, took in enumerate(times) if took]
        if points:
            axes.plot(*zip(*points, strict=True), "osD"[slot], color=colour, label=label)
        for took, row in points:
            axes.text(took, row, f"  {number(took)}", va="center", fontsize=8)
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", zorder=0)
    axes.set(xscale="log", xlabel="seconds (left is faster)", ylim=(len(names) - 0.5, -0.5))
    axes.set_yticks(range(len(names)), names)
    axes.margins(x=0.12)
    axes.set_title(_versions(results), fontsize=9)
    chart.suptitle(_title(results))
    chart.legend(loc="outside lower center", ncols=len(_SYSTEMS), frameon=False)
    return chart


def _title(results: Figures) -> str:
    return f"{results['shape']} on {results['machine']['device']}"


def _versions(results: Figures) -> str:
    versions = {"CUDA": results["machine"]["cuda"]}
    for system in _SYSTEMS:
        versions |= figure(results, system, "versions") or {}
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _conditions(results: Figures) -> str:
    machine, settings = results["machine"], figure(results, "prong", "settings") or {}
    changed = ", ".join(f"`{name}={value}`" for name, value in sorted(settings.items()))
    return (
        f"{_versions(results)}. Seed {results['seed']}, scale {results['scale']:g}, best of "
        f"{results['repeats']}. Prong's changed settings: {changed}. {rates(machine)}"
    )


def figure(results: Any, *path: str) -> Any:
    """None for what was not measured."""
    for key in path:
        results = results and results.get(key)
    return results or None


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".removesuffix(".")


def ratio(over: float | None, under: float | None) -> str:
    return f"{number(over / under)}x" if over and under else "-"


def table(rows: list[list[str]], align: str = "---:") -> str:
    """The first row is the header, and `align` is for every column but the first."""

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    header, *body = rows
    return "\n".join(map(line, [header, ["---", *[align] * (len(header) - 1)], *body]))
