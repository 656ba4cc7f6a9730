"""Runs a child process under watch, and ends it with all that it started."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Self

import psutil

from benchmarks.offline import ROOT

_POLL_S = 0.1
_STACKS_S = 3
_DEATH_S = 8


class Child:
    """Its output goes to a file, since a pipe would stay open for as long as any orphan lives."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._output = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._read = 0
        self._process = subprocess.Popen(
            command,
            env={**environment, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        # Remembered, since an orphan can no longer be traced to it.
        self._family = [psutil.Process(self._process.pid)]

    @property
    def status(self) -> int | None:
        return self._process.returncode

    def lines(self) -> Iterator[str]:
        """Waits a moment, and gives the lines that are new. With a status, they are the last."""
        with suppress(psutil.Error):
            living = self._family[0].children(recursive=True)
            self._family = list(dict.fromkeys([*self._family, *living]))
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_S)
        descriptor = self._output.fileno()
        data = os.pread(descriptor, os.fstat(descriptor).st_size - self._read, self._read)
        if self.status is None:
            data = data[: data.rfind(b"\n") + 1]
        self._read += len(data)
        return (line.decode(errors="replace") for line in data.splitlines())

    def abort(self) -> None:
        """Makes each Python print where its threads stand: one at a time, and parents first."""
        limit = time.monotonic() + _STACKS_S
        for member in self._family:
            with suppress(psutil.Error):
                member.send_signal(signal.SIGABRT)
            _wait_for_deaths([member], limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Waits for the deaths, so that the next child finds the card's memory free."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for member in self._family:
            with suppress(psutil.Error):
                member.kill()
        _wait_for_deaths(self._family, time.monotonic() + _DEATH_S)
        self._process.poll()
        self._output.close()


def _wait_for_deaths(processes: list[psutil.Process], limit: float) -> None:
    while time.monotonic() < limit and any(map(_is_alive, processes)):
        time.sleep(_POLL_S / 5)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # A zombie holds its memory for as long as any of its other threads lives.
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_zombie
    return False


def ending(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
