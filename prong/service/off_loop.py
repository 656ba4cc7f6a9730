"""Runs the slow parts of preparing a call on threads, for a limited time and while it is wanted."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from prong.engine.errors import PreparationInterruptedError, RequestError
from prong.engine.request import Tick
from prong.jobs import limits

# Work that outlasts this begins again on the few threads for long work, so that it can neither
# keep short work waiting nor take much of the GIL.
_SHORT_S = 0.06
_SHORT = ThreadPoolExecutor(32, "prong-prepare")
_LONG = ThreadPoolExecutor(3, "prong-prepare-long")
# Below this many values and characters, reading an input takes about a millisecond.
_LIGHT_VALUES, _LIGHT_CHARS = 8192, 100_000

_Result = TypeVar("_Result")


class _Timer:
    def __init__(self, seconds: float) -> None:
        self.left = seconds
        # One wait, as for a process to start, does not make work long.
        self._most_counted = seconds / 3
        self._last: float | None = None

    def tick(self) -> None:
        now = time.monotonic()
        self.left -= min(now - (self._last or now), self._most_counted)
        self._last = now
        if self.left < 0:
            raise PreparationInterruptedError


async def off_loop(work: Callable[[Tick], _Result]) -> _Result:
    """Runs `work` on a thread. Its `Tick` may restart it, and cancelling the task ends it."""
    return await on_threads(work, (_SHORT, _SHORT_S), (_LONG, limits.MAX_PREPARATION_S))


async def on_threads(
    work: Callable[[Tick], _Result], *tries: tuple[ThreadPoolExecutor, float]
) -> _Result:
    """Runs `work` on each pool in turn, until it ends within that pool's seconds."""
    loop = asyncio.get_running_loop()
    for threads, seconds in tries:
        timer = _Timer(seconds)
        try:
            return await loop.run_in_executor(threads, work, timer.tick)
        except PreparationInterruptedError:
            continue
        finally:
            timer.left = -1
    problem = f"takes over {seconds} s to prepare; send it in smaller parts"
    raise RequestError("input", problem)


async def parsed(parse: Callable[[Any], _Result], value: Any) -> _Result:
    """`parse(value)`, on a thread if the JSON value is large."""
    return parse(value) if _is_light(value) else await off_loop(lambda _: parse(value))


def _is_light(value: Any) -> bool:
    pending, values, chars = [value], 0, 0
    while pending and chars <= _LIGHT_CHARS:
        item = pending.pop()
        if isinstance(item, str):
            chars += len(item)
        elif isinstance(item, dict | list | tuple):
            if (values := values + len(item)) > _LIGHT_VALUES:
                return False
            if isinstance(item, dict):
                pending += item.values()
            elif item and not isinstance(item[0], int):
                pending += item
    return chars <= _LIGHT_CHARS
