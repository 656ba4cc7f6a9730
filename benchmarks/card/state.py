"""What the stages have found so far. It is saved as it grows, and the next call resumes from it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

# Stands for a stage's units until its child has listed them.
UNLISTED = "start"


class Attempt(BaseModel):
    """One try at one unit."""

    # The name of the remedy that was in force.
    remedy: str = ""
    figures: dict[str, Any] = {}
    # How it failed, if it did, and the end of its log.
    problem: str = ""
    tail: str = ""


class Record(BaseModel):
    """One stage's progress."""

    # Digests of where it ran and of what it was asked. If one changes, the stage starts again.
    setting: str
    task: str
    units: dict[str, list[Attempt]]
    # Why it cannot run on this machine.
    absent: str = ""
    # Figures that belong to no unit, such as the time to start, as they were first reported.
    extras: dict[str, Attempt] = {}
    # A failure with no unit under way, such as a crash at exit.
    aftermath: Attempt | None = None
    last_lines: str = ""
    seconds: float = 0.0
    # It does not start with less time than this, since less once got nothing done.
    needs_seconds: float = 0.0
    # The versions of the code that it ran on.
    sources: list[str] = []

    def passed(self) -> dict[str, Attempt]:
        last = {unit: tries[-1] for unit, tries in self.units.items() if tries}
        return {unit: attempt for unit, attempt in last.items() if not attempt.problem}

    def failed(self) -> dict[str, list[Attempt]]:
        """The units that failed at first, whatever became of their retries."""
        return {unit: tries for unit, tries in self.units.items() if tries and tries[0].problem}

    def has_failures(self) -> bool:
        return bool(self.failed() or self.aftermath)


class State(BaseModel):
    # The card, the versions and the settings, as of the last call.
    facts: dict[str, Any] = {}
    records: dict[str, Record] = {}
    # The stages that another call would go on with.
    remaining: list[str] = []


def read_state(path: Path) -> State:
    return State.model_validate_json(path.read_bytes()) if path.exists() else State()


def write_whole(path: Path, text: str) -> None:
    """Whenever the process is killed, the file is the old one or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, "utf-8")
    draft.replace(path)
