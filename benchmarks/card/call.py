"""One call of the command: resumes, runs stages until its time is up, and says what remains."""

import fcntl
import math
import os
import resource
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from benchmarks import children
from benchmarks.card.options import Options
from benchmarks.card.privacy import redactor
from benchmarks.card.report import markdown, summary, trials_of, tunings_of
from benchmarks.card.stages import FACTS, Stages, source_digest
from benchmarks.card.staging import Staging
from benchmarks.card.state import State, read_state, write_whole
from benchmarks.card.tile_choice import updated
from benchmarks.offline import ROOT
from benchmarks.protocol import VIRTUAL_GPU
from prong.kernels import cards, tiles

WORK_REMAINS = os.EX_TEMPFAIL
# For ending the last child, and writing the report.
_RESERVE_S = 12
_MOST_LOG_BYTES = 8 * 2**20


def run_call(options: Options, began: float) -> int:
    """Returns the exit status."""
    for folder in (options.results, options.model.parent):
        folder.mkdir(parents=True, exist_ok=True)
    # A crash would otherwise write out all the memory that CUDA has mapped.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with (options.results / "log.txt").open("a", buffering=1, encoding="utf-8") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            state = read_state(options.results / "state.json")
        except BlockingIOError:
            sys.exit(f"Another call is at work in {options.results}.")
        except ValidationError:
            sys.exit(f"{options.results}/state.json is damaged: delete it to start again.")
        staging = Staging(
            state,
            deadline=began + 60 * options.minutes - _RESERVE_S,
            source=f"{options.commit or _commit()} (source {source_digest()})",
            log=lambda line: print(line, file=log),
            save=lambda: _publish(options, state),
            redact=redactor(os.environ),
        )
        with suppress(KeyboardInterrupt):
            _run_stages(options, staging)
        _publish(options, state)
    print(summary(state))
    print(f"The report is {(options.out or options.results) / 'report.md'}")
    if state.remaining:
        return WORK_REMAINS
    return any(record.has_failures() for record in state.records.values())


def _run_stages(options: Options, staging: Staging) -> None:
    state = staging.state
    # The model is missing on a new machine, and so is all else that was prepared.
    unprepared = [] if children.is_written(options.model) else ["prepare"]
    for name in (FACTS.name, *unprepared, *options.again):
        state.records.pop(name, None)
    state.remaining = [FACTS.name]
    staging.enrol(FACTS)
    staging.sit(FACTS, math.inf, is_fresh=True)
    record, state.remaining = state.records[FACTS.name], []
    found = {**record.extras, **record.passed()}.values()
    state.facts = {name: value for each in found for name, value in each.figures.items()}
    if record.has_failures():
        return

    prepare, *others = Stages(options, state.facts).all()
    stages = [stage for stage in others if stage.name in options.stages]
    for stage in others:
        if stage in stages:
            staging.enrol(stage)
        elif earlier := state.records.get(stage.name):
            # It is not to run now, but must not show another card's results either.
            staging.enrol(replace(stage, task=earlier.task))
    if any(stage.ready and staging.work(stage) for stage in stages):
        staging.enrol(prepare)
        stages.insert(0, prepare)
    swept, tuned = trials_of(state), tunings_of(state)
    try:
        staging.run(stages)
    finally:
        if trials_of(state) != swept and _may_ship(options, state):
            write_whole(tiles.TABLE, _table(options, state))
        if tunings_of(state) != tuned and _may_ship(options, state):
            write_whole(cards.TUNINGS, _tunings(options, state))


def _may_ship(options: Options, state: State) -> bool:
    return state.facts.get("device") not in (None, VIRTUAL_GPU) and not options.is_rehearsal


def _table(options: Options, state: State) -> str:
    trials = trials_of(state) if _may_ship(options, state) else []
    return tiles.table_text(updated(tiles.measured_tiles(), trials))


def _tunings(options: Options, state: State) -> str:
    found = tunings_of(state) if _may_ship(options, state) else {}
    return cards.tunings_text(cards.measured_tunings() | found)


def _publish(options: Options, state: State) -> None:
    try:
        page = markdown(options, state)
    except Exception:
        # A card's minutes are scarce, and the page can be made again from the state.
        page = f"The report could not be written.\n\n```\n{traceback.format_exc()}```\n"
    files = {
        "state.json": state.model_dump_json(),
        "report.md": redactor(os.environ)(page),
        "tiles.json": _table(options, state),
        "tunings.json": _tunings(options, state),
    }
    for name, text in files.items():
        write_whole(options.results / name, text)
    if options.out and options.out != options.results:
        log = (options.results / "log.txt").read_bytes()[-_MOST_LOG_BYTES:]
        for name, text in (files | {"log.txt": log.decode(errors="replace")}).items():
            write_whole(options.out / name, text)


def _commit() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(
            command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    return "unknown"
