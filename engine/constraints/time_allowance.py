"""Bounds the time that one job's grammar takes from the thread that every job shares.

llguidance's own limits count a mask's parser items, not the work of finding them: an ambiguous
grammar takes a second within limits that a harmless one, written a character at a time, needs.
"""

from collections.abc import Callable
from typing import TypeVar

from ..errors import RequestError
from .cpu_clock import thread_time

# In seconds of this thread's CPU time, so a busy machine fails no job.
A_MASK = 0.01
MOST_SAVED = 0.2

_Result = TypeVar("_Result")


class TimeAllowance:
    """The CPU time that a job's choices may spend on masks. Each mask earns `A_MASK` more."""

    def __init__(self) -> None:
        self._left = MOST_SAVED

    def spend(self, work: Callable[[], _Result], field: str) -> _Result:
        self._left = min(self._left + A_MASK, MOST_SAVED)
        started = thread_time()
        result = work()
        self._left -= thread_time() - started
        if self._left < 0:
            raise RequestError(
                field,
                "the structure takes too long to follow; simplify it, and let no text parse "
                "in many ways",
            )
        return result
