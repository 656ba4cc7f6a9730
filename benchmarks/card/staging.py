"""Decides which stage runs next, on which units, with which remedy, and for how long."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.card.privacy import Redactor
from benchmarks.card.sitting import Sitting
from benchmarks.card.stage import REMEDIES, Remedy, Stage
from benchmarks.card.state import Attempt, Record, State

_SAVE_EVERY_S = 5


@dataclass
class Staging:
    state: State
    # By the monotonic clock.
    deadline: float
    # Names the version of the code.
    source: str
    log: Callable[[str], object]
    save: Callable[[], None]
    redact: Redactor
    # No later call would have more time for the first stage that this one runs.
    _is_fresh: bool = True

    def enrol(self, stage: Stage) -> None:
        """Gives a stage its record: the one that it has, if that still holds."""
        record = self.state.records.get(stage.name)
        if not record or (record.setting, record.task) != (stage.setting, stage.task):
            if record:
                _say(f"{stage.name}: starting again, since what it rests on has changed")
            units: dict[str, list[Attempt]] = {unit: [] for unit in stage.units}
            record = Record(setting=stage.setting, task=stage.task, units=units)
        record.absent = stage.absent
        self.state.records[stage.name] = record

    def work(self, stage: Stage) -> tuple[Remedy, list[str]] | None:
        """The units to try next: those never tried, and then the failed, a remedy at a time."""
        if stage.absent:
            return None
        due: dict[int, list[str]] = {}
        names, first = [remedy.name for remedy in stage.remedies], self._first_remedy(stage)
        for unit, tries in self.state.records[stage.name].units.items():
            if not tries:
                due.setdefault(first, []).append(unit)
            elif tries[-1].problem and tries[-1].remedy in names[:-1]:
                due.setdefault(names.index(tries[-1].remedy) + 1, []).append(unit)
        return (stage.remedies[min(due)], due[min(due)]) if due else None

    def run(self, stages: Sequence[Stage]) -> None:
        """In order, until the deadline. A stage that has had its turn waits for the others'."""
        while fitting := list(filter(self._fits, self._pending(stages))):
            stage = min(fitting, key=self._turns_taken)
            record = self.state.records[stage.name]
            share = stage.turn - record.seconds % stage.turn
            if len(fitting) == 1 or self.deadline == math.inf:
                share = math.inf
            self.sit(stage, max(share, stage.least, record.needs_seconds), self._is_fresh)
            self._is_fresh = False

    def sit(self, stage: Stage, share: float, is_fresh: bool) -> None:
        """One run of the stage's child, for at most `share` seconds."""
        work, record = self.work(stage), self.state.records[stage.name]
        assert work
        remedy, units = work
        heading = f"{stage.name} {remedy.name}".strip()
        _say(f"{heading}: running")
        self.log(f"### {heading}")
        record.sources = list(dict.fromkeys([*record.sources, self.source]))
        sitting = Sitting(stage, record, remedy, units, self.redact)
        began = saved = time.monotonic()

        def tick() -> None:
            nonlocal saved
            if time.monotonic() - saved > _SAVE_EVERY_S:
                self.save()
                saved = time.monotonic()

        left = self.deadline - began
        ended = sitting.run(min(share, left), self.log, tick)
        took = time.monotonic() - began
        record.seconds += took
        if ended or sitting.settled:
            record.needs_seconds = 0
        elif is_fresh and share >= left:
            sitting.give_up(f"did not finish in a whole call of {left:.0f} s")
        else:
            record.needs_seconds = 2 * took
        _say(f"{heading}: {tally(record)}{'' if ended else '; its time is up'}")
        self.save()

    def _pending(self, stages: Sequence[Stage]) -> list[Stage]:
        unfinished = [stage for stage in stages if self.work(stage)]
        able = [stage for stage in unfinished if not stage.ready or stage.ready()]
        self.state.remaining = [stage.name for stage in unfinished] if able else []
        return able

    def _fits(self, stage: Stage) -> bool:
        left, record = self.deadline - time.monotonic(), self.state.records[stage.name]
        return left > (0 if self._is_fresh else max(stage.least, record.needs_seconds))

    def _turns_taken(self, stage: Stage) -> float:
        if self.deadline == math.inf:
            return 0
        return self.state.records[stage.name].seconds // stage.turn

    def _first_remedy(self, stage: Stage) -> int:
        leader = self.state.records.get(stage.follows or "")
        needed = [REMEDIES[each.remedy] for each in leader.passed().values()] if leader else []
        return max((stage.remedies.index(r) for r in needed if r in stage.remedies), default=0)


def tally(record: Record) -> str:
    failed = record.failed()
    fine = [attempt for unit, attempt in record.passed().items() if unit not in failed]
    skipped = sum("skipped" in attempt.figures for attempt in fine)
    counts = {
        "passed": len(fine) - skipped,
        "skipped": skipped,
        "failed": len(failed),
        "to do": len(record.units) - len(fine) - len(failed),
    }
    return (
        ", ".join(f"{count} {word}" for word, count in counts.items() if count) or "nothing to do"
    )


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
