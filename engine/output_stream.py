"""Carries a call's deltas from the engine's thread to whoever waits for it."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from .errors import RequestError
from .request import ChoiceDelta

Waiter = asyncio.Future[None] | threading.Event
_Waiter = TypeVar("_Waiter", bound=Waiter)

# A stream with this much unread pauses its call, by the measure of `ChoiceDelta.size`.
MAX_UNREAD_BYTES = 4_000_000


class OutputStream:
    """A call's deltas, to iterate once with `for` or `async for`.

    What gathers between two reads is merged. `notify` asks the engine to look at its state.
    The engine lets tokens gather for `interval_s` between two posts, unless the call ends.
    """

    def __init__(self, notify: Callable[["OutputStream"], None]) -> None:
        self._notify = notify
        self.is_aborted = False
        self.interval_s = 0.0
        self._unread_bytes = 0
        self._deltas: list[ChoiceDelta] = []
        self._lock = threading.Lock()
        self._waiter: Waiter | None = None
        self._error: RequestError | None = None
        self._ended = False

    @property
    def is_behind(self) -> bool:
        return self._unread_bytes > MAX_UNREAD_BYTES

    def notify(self) -> None:
        self._notify(self)

    def abort(self) -> None:
        if not self._ended:
            self.is_aborted = True
            self.notify()

    def __iter__(self) -> Iterator[list[ChoiceDelta]]:
        while not self._ended or self._deltas or self._error:
            if event := self._waiter_if_empty(threading.Event):
                event.wait()
            if deltas := self._take():
                yield deltas

    async def __aiter__(self) -> AsyncIterator[list[ChoiceDelta]]:
        new_future = asyncio.get_running_loop().create_future
        while not self._ended or self._deltas or self._error:
            if future := self._waiter_if_empty(new_future):
                await future
            if deltas := self._take():
                yield deltas

    def _waiter_if_empty(self, new_waiter: Callable[[], _Waiter]) -> _Waiter | None:
        with self._lock:
            if self._deltas or self._ended:
                return None
            self._waiter = waiter = new_waiter()
            return waiter

    def _take(self) -> list[ChoiceDelta]:
        with self._lock:
            if self._error is not None:
                try:
                    raise self._error
                finally:
                    # Its traceback leads back here, and would keep the job until a collection.
                    self._error = None
            deltas, was_behind = self._deltas, self.is_behind
            self._deltas, self._unread_bytes = [], 0
        if was_behind and not self._ended:
            self.notify()
        if len(deltas) == 1:
            return deltas
        merged: dict[int, ChoiceDelta] = {}
        for delta in deltas:
            if (earlier := merged.setdefault(delta.index, delta)) is not delta:
                earlier.absorb(delta)
        return [merged[index] for index in sorted(merged)]

    def post(
        self, deltas: list[ChoiceDelta], ended: bool, error: RequestError | None = None
    ) -> Waiter | None:
        """Adds the engine's deltas. Returns what the engine must pass to `wake`."""
        with self._lock:
            self._deltas += deltas
            for delta in () if ended else deltas:
                self._unread_bytes += delta.size
            # Last, since a reader looks at `_ended` without the lock.
            self._error, self._ended = error, ended
            waiter, self._waiter = self._waiter, None
        return waiter


def wake(waiters: list[Waiter | None]) -> None:
    """Wakes readers, with one call into each event loop however many streams have deltas."""
    futures = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, threading.Event):
            waiter.set()
        elif waiter is not None:
            futures[waiter.get_loop()].append(waiter)
    for loop, own in futures.items():
        # The caller's loop may have closed since it last waited.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(_resolve, own)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
