"""Runs stages as `benchmarks.card` does, with no card."""

import json
import math
import os
import sys
import time
from pathlib import Path

from benchmarks.card.options import STAGES, Options
from benchmarks.card.privacy import redactor
from benchmarks.card.stage import Launch, Stage
from benchmarks.card.staging import Staging
from benchmarks.card.state import State

CHILD = Path(__file__).parent / "stand_in" / "stage_child.py"
CARD = {
    "device": "A Card",
    "capability": 90,
    "memory": 80 * 2**30,
    "multiprocessors": 132,
    "driver": "580.1",
    "versions": {"torch": "2.11.0"},
    "settings": {},
    "cores": 2,
    "host_memory": 2**37,
}


def options(work, shape="qwen3-8b", **changes):
    usual = {"minutes": 9, "stages": list(STAGES), "again": [], "swept": [shape], "vllm": None}
    usual |= {"out": None, "commit": "abc1234", "acceptance": 2.5, "pytest_arguments": []}
    return Options(shape=shape, work=work, **usual | changes)


def stand_in(name, script=(), units=("a", "b", "c"), lists=False, **fields):
    """`script` gives a unit, "before" or "after" its deed, and the variables that prevent it."""
    deeds = {
        key: [deed, None] if isinstance(deed, str) else deed for key, deed in dict(script).items()
    }

    def launch(wanted, record):
        todo = [unit for unit in units if unit in wanted or unit not in record.units]
        argument = json.dumps([todo, units if lists else None, deeds])
        return Launch([sys.executable, "-S", str(CHILD), argument])

    return Stage(name, launch, **({} if lists else {"units": units}), **{"least": 0.2} | fields)


def call(stages, state=None, seconds=math.inf, log=None):
    """The state goes through JSON, as it does between calls."""
    state = State.model_validate_json((state or State(facts=CARD)).model_dump_json())
    lines = [] if log is None else log
    deadline, redact = time.monotonic() + seconds, redactor(os.environ)
    staging = Staging(state, deadline, "abc1234", lines.append, lambda: None, redact)
    for stage in stages:
        staging.enrol(stage)
    staging.run(stages)
    return state


def history(state, stage):
    """Each unit's attempts: the remedy, and whether it passed."""
    units = state.records[stage].units
    return {unit: [(each.remedy, not each.problem) for each in units[unit]] for unit in units}
