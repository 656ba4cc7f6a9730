"""A stage: a child process that works through units, and what is tried when one fails.

The child speaks as `benchmarks.protocol` says. It announces each unit, and then reports figures
under its name, with a `problem` among them if the unit failed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.card.state import UNLISTED, Record

# A child that alone knows its units reports {"names": [...]} under this name, before any of them.
UNITS = "units"


class Remedy(NamedTuple):
    name: str
    variables: Mapping[str, str]
    # What it shows, if a unit that failed until now passes with it.
    cause: str


AS_IS = Remedy("", {}, "")
NO_DEPENDENT_LAUNCH = Remedy(
    "without dependent launch", {"PRONG_DEPENDENT_LAUNCH": "0"}, "dependent launch"
)
NO_GRAPHS = Remedy(
    "without dependent launch or graphs",
    {**NO_DEPENDENT_LAUNCH.variables, "ENFORCE_EAGER": "true"},
    "CUDA graphs",
)
ALONE = Remedy("alone", {"PYTEST_XDIST_AUTO_NUM_WORKERS": "0"}, "other tests, or chance")
REMEDIES = {remedy.name: remedy for remedy in (AS_IS, ALONE, NO_DEPENDENT_LAUNCH, NO_GRAPHS)}


class Launch(NamedTuple):
    command: list[str]
    variables: Mapping[str, object] = {}
    # A folder that goes first on Python's path.
    site: Path | None = None


@dataclass(frozen=True)
class Stage:
    name: str
    # The command for these units of that record.
    launch: Callable[[list[str], Record], Launch]
    units: tuple[str, ...] = (UNLISTED,)
    # As in its record.
    setting: str = ""
    task: str = ""
    # After this many seconds, later stages have their turn before it goes on.
    turn: float = 240
    # It hangs if for this many seconds it neither reports nor compiles a kernel.
    patience: float = 120
    # With less time than this left in a call, starting is a waste.
    least: float = 30
    remedies: tuple[Remedy, ...] = (AS_IS, NO_DEPENDENT_LAUNCH, NO_GRAPHS)
    # It starts with the remedy that this stage needed, so that one fault does not cost all times.
    follows: str | None = None
    # Why it cannot run on this machine.
    absent: str = ""
    # Whether what it needs has been prepared, if it needs anything.
    ready: Callable[[], bool] | None = None
    # A line of the log that matches this fails the unit under way.
    alarm: str | None = None
