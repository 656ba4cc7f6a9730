"""The folder that holds what scripts/gpu installs and builds, shared by every checkout."""

import contextlib
import fcntl
import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "prong"
STDERR = 2


def digest(*texts: str) -> str:
    """A short name for what is made from these texts."""
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes from working on a folder, which need not exist yet."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run(*command: str | Path, cwd: Path | None = None) -> None:
    """Runs an installer or a compiler, away from the stdin and stdout of the user's program."""
    subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, stdout=STDERR, check=True)
