"""A thread's CPU time, cheaply enough to ask for several times a token."""

import threading
import time

# The system's own clock is a system call. A reading stands for this long.
_FRESH_S = 0.001


class _Reading(threading.local):
    expires = seconds = 0.0


_last = _Reading()


def thread_time() -> float:
    """As `time.thread_time`, and at most 1 ms behind it."""
    if (now := time.monotonic()) > _last.expires:
        _last.expires, _last.seconds = now + _FRESH_S, time.thread_time()
    return _last.seconds
