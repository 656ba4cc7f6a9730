"""A worker or server in a process of its own."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

ON_LOOPBACK = {"HOST": "127.0.0.1", "PORT": "0", "PORT_HEALTH": "", "API_KEY": ""}


class Launched:
    """`arguments` are Python's, and `settings` are added to the environment."""

    def __init__(self, *arguments: str, **settings: str) -> None:
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            env=os.environ | settings,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def log(self) -> str:
        return Path(self._log.name).read_text()

    def wait_for_server(self) -> str:
        """Returns its address."""
        return self._wait(r"Ready: .* (http\S+)/v1")[1]

    def wait_for_worker(self) -> None:
        self._wait("Starting Serverless Worker")

    def _wait(self, pattern: str) -> re.Match[str]:
        while not (match := re.search(pattern, self.log())):
            if self.process.poll() is not None:
                sys.exit(self.log())
            time.sleep(0.05)
        return match

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # The whole group, for the SDK's heartbeat process.
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()
