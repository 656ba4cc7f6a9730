"""The memory and CPU time of a process and its children, on Linux."""

import re
from contextlib import suppress
from pathlib import Path

import psutil


class Family:
    def __init__(self, pid: int) -> None:
        self._parent = psutil.Process(pid)
        self._base: dict[int, float] = {}
        self._peaks: dict[int, float] = {}

    def reset_peak(self) -> float:
        """Returns the megabytes that are resident now."""
        self._base = self._megabytes("VmRSS")
        for pid in self._base:
            with suppress(OSError):
                Path(f"/proc/{pid}/clear_refs").write_text("5")
        self._peaks = dict(self._base)
        return sum(self._base.values())

    def added_mb(self) -> float:
        """The sum of each one's peak since the reset. It sees only children that live now or did
        at an earlier call."""
        for pid, peak in self._megabytes("VmHWM").items():
            # Until a new child has run exec, it shows its parent's memory.
            self._peaks[pid] = peak if pid in self._peaks else 0
        return sum(max(peak - self._base.get(pid, 0), 0) for pid, peak in self._peaks.items())

    def cpu_seconds(self) -> float:
        total = 0.0
        for member in self._members():
            with suppress(psutil.NoSuchProcess):
                total += sum(member.cpu_times()[:4])
        return total

    def _members(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self._parent, *self._parent.children(recursive=True)]
        return []

    def _megabytes(self, field: str) -> dict[int, float]:
        found = {}
        for member in self._members():
            with suppress(OSError):
                status = Path(f"/proc/{member.pid}/status").read_text()
                if match := re.search(rf"{field}:\s*(\d+)", status):
                    found[member.pid] = int(match[1]) * 1024 / 1e6
        return found
