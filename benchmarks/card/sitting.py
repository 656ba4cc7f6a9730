"""One run of a stage's child: turns what it prints, and how it ends, into attempts at units."""

import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import orjson

from benchmarks import children
from benchmarks.card.privacy import Redactor, without_secrets
from benchmarks.card.stage import UNITS, Remedy, Stage
from benchmarks.card.state import UNLISTED, Attempt, Record
from benchmarks.card.watch import Child, ending
from benchmarks.protocol import BEGUN_MARK, MARK, Figures

_TAIL_LINES = 50
_LINE_LENGTH = 300
_MESSAGE = re.compile(f'{MARK}({{".*}})$|{BEGUN_MARK}(".*")$')


def _message(line: str) -> str | Figures | None:
    """What is announced or reported. Another process may have written into the same line."""
    with suppress(orjson.JSONDecodeError):
        if found := _MESSAGE.search(line):
            return orjson.loads(found[1] or found[2])
    return None


class Sitting:
    def __init__(
        self, stage: Stage, record: Record, remedy: Remedy, units: list[str], redact: Redactor
    ) -> None:
        self._stage, self._record, self._remedy, self._redact = stage, record, remedy, redact
        self._left = dict.fromkeys(units)
        self._under_way: dict[str, None] = {}
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        # The first lines from an alarm on, since the first error is the one that matters.
        self._alarm: list[str] = []
        self._heard = time.time()
        self._any_failed = False
        self.settled = 0

    def run(self, seconds: float, log: Callable[[str], object], tick: Callable[[], None]) -> bool:
        """False if the time ran out first."""
        limit = time.monotonic() + seconds
        launch = self._stage.launch(list(self._left), self._record)
        variables = {**launch.variables, **self._remedy.variables}
        environment = without_secrets(children.environment(launch.site, variables))
        try:
            child = Child(launch.command, environment)
        except OSError as error:
            self.give_up(f"could not be started: {error.strerror}")
            return True
        with child:
            hangs = False
            while child.status is None and not hangs and time.monotonic() < limit:
                if hangs := self._silence(environment) > self._stage.patience:
                    child.abort()
                for line in child.lines():
                    log(self._redact(line))
                    self._read(line)
                tick()
            status = child.status
        self._record.last_lines = self._last_lines()
        if hangs:
            self.give_up(f"hung: no sign of life for {self._stage.patience:.0f} s")
        elif status is None:
            if self._alarm and self._under_way:
                self.give_up("raised an alarm")
            return False
        elif self._under_way or (not self._any_failed and (status or self._left)):
            self.give_up(ending(status) if status else "ended without a result")
        return True

    def give_up(self, problem: str) -> None:
        """Fails the units under way. If none has even begun, the start failed, and so do all."""
        tail = self._last_lines()
        culprits = self._under_way or ({} if self.settled else self._left)
        if not culprits:
            self._record.aftermath = Attempt(remedy=self._remedy.name, problem=problem, tail=tail)
        for unit in list(culprits):
            self._settle(unit, {"problem": problem, "tail": tail})
            tail = ""

    def _silence(self, environment: dict[str, str]) -> float:
        cache = Path(environment.get("TRITON_CACHE_DIR", "/nonexistent"))
        return time.time() - max(self._heard, cache.stat().st_mtime if cache.exists() else 0)

    def _read(self, line: str) -> None:
        value = _message(line)
        if value is None:
            self._tail.append(line)
            if self._alarm or (self._stage.alarm and re.search(self._stage.alarm, line)):
                self._alarm += [line][: _TAIL_LINES - len(self._alarm)]
            return
        self._heard = time.time()
        if isinstance(value, str):
            if value in self._left:
                self._under_way[value] = None
            return
        for name, figures in value.items():
            if name == UNITS:
                self._list(figures["names"])
            elif name in self._left:
                self._settle(name, figures)
            elif name not in self._record.units:
                extra = Attempt(remedy=self._remedy.name, figures=figures)
                self._record.extras.setdefault(name, extra)

    def _list(self, names: list[str]) -> None:
        """Units that are gone are dropped, and new ones take over the failures to start."""
        known = self._record.units
        inherited = known.pop(UNLISTED, [])
        new = [name for name in names if name not in known]
        self._record.units = {name: known.get(name, []) for name in names}
        for name in new:
            self._record.units[name] = inherited
            inherited = [attempt.model_copy(update={"tail": ""}) for attempt in inherited]
        wanted = {*self._left, *new}
        self._left = dict.fromkeys(filter(wanted.__contains__, names))

    def _settle(self, unit: str, figures: Figures) -> None:
        problem, tail = figures.pop("problem", ""), figures.pop("tail", None)
        if self._alarm:
            problem, tail = problem or "raised an alarm", "\n".join(self._alarm)
            self._alarm = []
        if problem:
            tail = self._last_lines() if tail is None else self._shortened(tail.splitlines())
        self._record.units[unit].append(
            Attempt(
                remedy=self._remedy.name,
                figures=figures,
                problem=self._redact(problem),
                tail=tail or "",
            )
        )
        del self._left[unit]
        self._under_way.pop(unit, None)
        self._any_failed |= bool(problem)
        self.settled += 1

    def _last_lines(self) -> str:
        return self._shortened(list(self._tail))

    def _shortened(self, lines: list[str]) -> str:
        return "\n".join(self._redact(line)[:_LINE_LENGTH] for line in lines[-_TAIL_LINES:])
