"""Another commit's product, to measure in place of the working tree's."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def export(commit: str, folder: Path) -> None:
    """Writes a commit's product, and nothing else of it, into the folder."""
    command = ["git", "-C", str(ROOT), "archive", commit, "prong", "engine", "kernels"]
    archive = subprocess.run(command, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"git could not export {commit}.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
