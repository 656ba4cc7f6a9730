"""The host's work for one call between two draws, done so that no other call waits long for it."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from threading import Semaphore, Thread
from time import monotonic

from ..constraints.cpu_clock import thread_time
from .generation import Generation

# What a call may take of the engine's thread in a step. It is CPU time, so that a busy machine
# slows no job further.
MAX_TURN_S = 0.02
# Work on another thread that takes this long may take minutes.
_OVERDUE_S = 1.0
_THREADS = 32
_backlog: deque[tuple["HostWork", Future[None]]] = deque()


class HostWork:
    """A queue of tasks. Each is a generator that yields where it can be interrupted.

    A generation is held from when its task is added until `finished` gives it back.
    """

    def __init__(self) -> None:
        self._tasks: deque[tuple[Generation, Iterator[None]]] = deque()
        self._finished: deque[Generation] = deque()
        self._elsewhere: Future[None] | None = None
        self._sent_at = 0.0
        self._error: Exception | None = None
        self._is_cancelled = False

    @property
    def is_pending(self) -> bool:
        return bool(self._tasks or self._finished or self._elsewhere)

    @property
    def is_elsewhere(self) -> bool:
        return self._elsewhere is not None and not self._elsewhere.done()

    @property
    def is_overdue(self) -> bool:
        return self.is_elsewhere and monotonic() > self._sent_at + _OVERDUE_S

    def add(self, generation: Generation, task: Iterator[None]) -> None:
        generation.is_held = True
        self._tasks.append((generation, task))

    def run(self, seconds: float) -> None:
        """Works for that long, and then to the next yield."""
        deadline = thread_time() + seconds
        try:
            while self._tasks:
                generation, task = self._tasks[0]
                for _ in task:
                    if self._is_cancelled or thread_time() > deadline:
                        return
                self._finished.append(generation)
                self._tasks.popleft()
                if self._is_cancelled or (self._tasks and thread_time() > deadline):
                    return
        except Exception as error:
            self._error = error

    def send_elsewhere(self, on_end: Callable[[], None]) -> Future[None] | None:
        """Leaves all the tasks to another thread. None if one has them, or there are none."""
        if self.is_elsewhere or self._error or not self._tasks:
            return None
        self._elsewhere, self._sent_at = Future(), monotonic()
        self._elsewhere.add_done_callback(lambda _: on_end())
        _backlog.append((self, self._elsewhere))
        return self._elsewhere

    def finished(self) -> Iterator[Generation]:
        """Gives back the generations whose tasks are done. Raises what a task did."""
        if not self.is_elsewhere:
            self._elsewhere = None
        if self._error is not None:
            raise self._error
        while self._finished:
            generation = self._finished.popleft()
            generation.is_held = False
            yield generation

    def cancel(self) -> None:
        self._is_cancelled = True
        if not self.is_elsewhere:
            self._tasks.clear()


def await_elsewhere(sent: list[Future[None]], seconds: float) -> None:
    """Starts the work that was sent, and waits up to that long for it.

    One thread takes all of it, since several would fight for the GIL. More join if that is slow.
    """
    _threads().release()
    if late := wait(sent, seconds / 2).not_done:
        _threads().release(len(late))
        wait(late, seconds / 2)


@cache
def _threads() -> Semaphore:
    """Each release wakes one. An executor's would take no work once the main thread has ended."""
    wakeups = Semaphore(0)

    def serve(work: HostWork, end: Future[None]) -> None:
        work.run(math.inf)
        end.set_result(None)

    def serve_all() -> None:
        while wakeups.acquire():
            with suppress(IndexError):
                while True:
                    serve(*_backlog.popleft())

    for _ in range(_THREADS):
        Thread(target=serve_all, name="prong-masks", daemon=True).start()
    return wakeups
