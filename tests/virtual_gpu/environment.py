"""The Python environment of scripts/gpu: the image's pins, and the project's other packages."""

import os
import sys
import tomllib
from pathlib import Path

from tests.virtual_gpu.cache import CACHE, locked, run

ROOT = Path(__file__).parents[2]


def requirements() -> set[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "builder/requirements.in").read_text().splitlines()
    pins = {line.partition("#")[0].strip() for line in lines} - {""}
    return {*pins, *project["dependencies"], *project["optional-dependencies"]["dev"]}


def _install(python: Path, wanted: set[str]) -> None:
    """uv takes a third of pip's CPU time for this, and compiles no bytecode: most modules are never
    imported, and Python compiles the others on first use."""
    run(python, "-m", "pip", "install", "-q", "--disable-pip-version-check", "--no-compile", "uv")
    # A mirror can take minutes to start sending a large wheel.
    os.environ.setdefault("UV_HTTP_TIMEOUT", "300")
    options = "--quiet", "--no-cache", "--python", python
    run(python, "-m", "uv", "pip", "install", *options, *sorted(wanted))


def installed_python() -> Path:
    """The environment's interpreter, once every requirement is met."""
    folder = CACHE / f"venv-{sys.implementation.cache_tag}"
    python, stamp = folder / "bin/python", folder / "installed.txt"
    wanted = requirements()
    with locked(folder):
        if not (python.exists() and (folder / "bin/pip").exists()):
            print(f"Installing the CUDA build of torch into {folder}: 5 GB.", file=sys.stderr)
            run(sys.executable, "-m", "venv", "--clear", folder)
        if not (stamp.exists() and wanted <= set(stamp.read_text().splitlines())):
            stamp.unlink(missing_ok=True)
            _install(python, wanted)
            stamp.write_text("\n".join(sorted(wanted)))
    return python
