"""Carries a call's deltas from the engine's thread to whoever waits for it."""

import asyncio
import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator

from .errors import RequestError
from .request import ChoiceDelta

Waiter = asyncio.Future[None] | threading.Event


# A stream with this much unread pauses its call, by the measure of `ChoiceDelta.size`.
MAX_UNREAD_BYTES = 4_000_000


class OutputStream:
    """A call's deltas, to iterate once with `for` or `async for`.

    What gathers between two reads is merged. `notify` asks the engine to look at its state.
    """

    def __init__(self, notify: Callable[["OutputStream"], None]) -> None:
        self._notify = notify
        self.is_aborted = False
        self._unread_bytes = 0
        self._deltas: deque[ChoiceDelta] = deque()
        self._lock = threading.Lock()
        self._waiter: Waiter | None = None
        self._wakes_on_deltas = True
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
        ended = False
        while not ended:
            event = threading.Event()
            deltas, ended = self._take(event)
            if deltas:
                yield deltas
            elif not ended:
                event.wait()

    async def __aiter__(self) -> AsyncIterator[list[ChoiceDelta]]:
        loop, ended = asyncio.get_running_loop(), False
        while not ended:
            future: asyncio.Future[None] = loop.create_future()
            deltas, ended = self._take(future)
            if deltas:
                yield deltas
            elif not ended:
                await future

    async def rest(self, seconds: float) -> None:
        """Between two reads: lets deltas gather for that long, or until the job ends."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()
        with self._lock:
            if self._ended:
                return
            self._waiter, self._wakes_on_deltas = future, False
        timer = loop.call_later(seconds, _resolve, [future])
        await future
        timer.cancel()

    def _take(self, waiter: Waiter) -> tuple[list[ChoiceDelta], bool]:
        with self._lock:
            if self._error is not None:
                raise self._error
            deltas, ended = self._deltas, self._ended
            if not deltas:
                self._waiter, self._wakes_on_deltas = waiter, True
                return [], ended
            was_behind, self._deltas, self._unread_bytes = self.is_behind, deque(), 0
        if was_behind and not ended:
            self.notify()
        merged: dict[int, ChoiceDelta] = {}
        for delta in deltas:
            if (earlier := merged.setdefault(delta.index, delta)) is not delta:
                earlier.absorb(delta)
        return [merged[index] for index in sorted(merged)], ended

    def post(
        self, deltas: list[ChoiceDelta], ended: bool, error: RequestError | None = None
    ) -> Waiter | None:
        """Adds the engine's deltas. Returns what the engine must pass to `wake`."""
        with self._lock:
            self._deltas += deltas
            for delta in () if ended else deltas:
                self._unread_bytes += delta.size
            self._ended, self._error = ended, error
            if not (ended or self._wakes_on_deltas):
                return None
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
