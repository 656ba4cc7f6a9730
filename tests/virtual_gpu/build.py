"""Builds native/ into a libcuda.so.1 that stands in for CUDA's driver and runtime."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.virtual_gpu.cache import CACHE, digest, locked
from tests.virtual_gpu.environment import run

NATIVE = Path(__file__).parent / "native"
OLDEST_GCC = 12  # The first with _Float16 on x86-64.


def check_machine() -> None:
    """Exits, naming what is missing, on a machine that cannot run the virtual GPU."""
    machine = f"{platform.machine()} {platform.system()}"
    if machine != "x86_64 Linux":
        sys.exit(f"The virtual GPU needs x86-64 Linux, and this is {machine}.")
    for compiler in ("gcc", "g++"):
        if not shutil.which(compiler):
            sys.exit(f"The virtual GPU needs {compiler} {OLDEST_GCC} or later, and found none.")
        version = subprocess.check_output([compiler, "-dumpversion"], text=True).strip()
        if int(version.partition(".")[0]) < OLDEST_GCC:
            sys.exit(f"The virtual GPU needs {compiler} {OLDEST_GCC} or later, not {version}.")


def built_library(python: Path) -> Path:
    """The library, compiled against the CUDA headers that came with this interpreter's torch."""
    sources = [path.read_text() for path in sorted(NATIVE.iterdir())]
    folder = CACHE / f"virtual-gpu-{digest(Path(__file__).read_text(), *sources)}"
    library = folder / "libcuda.so.1"
    with locked(folder):
        if library.exists():
            return library
        folder.mkdir(exist_ok=True)
        find = "from importlib.util import find_spec; print(find_spec('triton').origin)"
        site = Path(subprocess.check_output([python, "-c", find], text=True).strip()).parents[1]
        driver = site / "triton/backends/nvidia/include"
        # The driver's other functions do nothing, and succeed.
        names = sorted(set(re.findall(r"\bcu[A-Z]\w+", (driver / "cuda.h").read_text())))
        stubs = (f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
        (folder / "rest.c").write_text("".join(stubs))
        run("gcc", "-fPIC", "-c", folder / "rest.c", "-o", folder / "rest.o")
        flags = "-O3", "-march=native", "-fPIC", "-fno-semantic-interposition"
        run("gcc", *flags, "-c", NATIVE / "machine.c", "-o", folder / "machine.o")
        flags = "-O2", "-std=c++17", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1"
        headers = f"-I{site}/nvidia/cu13/include", f"-I{driver}"
        parts = NATIVE / "runtime.cpp", folder / "rest.o", folder / "machine.o"
        run("g++", *flags, *headers, *parts, "-o", folder / "draft.so")
        (folder / "draft.so").rename(library)
    return library
