"""Reads files into the page cache, so that a slow volume works while the imports run."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_THREADS = 8
# A thread needs the GIL between pieces, and an import can hold it for a second.
_PIECE_BYTES = 256 << 20
# A container's limit, in cgroups 2 and 1. /proc/meminfo tells only of the host.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class ReadAhead:
    """Threads that page files in, from now on. Any fault is left for the real reader to report."""

    def __init__(self, files: Sequence[Path], most_bytes: int) -> None:
        self._pieces: deque[tuple[Path, int, int]] = deque()
        for path in files:
            with suppress(OSError):
                size = min(path.stat().st_size, most_bytes)
                most_bytes -= size
                for start in range(0, size, _PIECE_BYTES):
                    self._pieces.append((path, start, min(start + _PIECE_BYTES, size)))
        self.threads = [
            threading.Thread(target=self._read, name="prong-read-ahead", daemon=True)
            for _ in range(min(_THREADS, len(self._pieces)))
        ]
        for thread in self.threads:
            thread.start()

    def stop(self) -> None:
        self._pieces.clear()

    def _read(self) -> None:
        with suppress(IndexError):
            while True:
                page_in(*self._pieces.popleft())


def page_in(path: Path, start: int, end: int) -> None:
    """Brings a range of a file into the page cache."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere, path.open("rb") as file:
        # Unlike a read, this copies nothing; unlike a hint, it is never cut short.
        while sent := os.sendfile(nowhere.fileno(), file.fileno(), start, end - start):
            start += sent


def spare_memory() -> int:
    """The bytes to read ahead. More could push out what was read first, or the libraries."""
    limits = [psutil.virtual_memory().available]
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # With no limit, the file says "max".
            limits.append(int(Path(path).read_text()))
    return min(limits) // 2
