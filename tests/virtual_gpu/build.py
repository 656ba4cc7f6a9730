"""Builds native/ into a libcuda.so.1, which stands in for CUDA's driver and runtime."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.virtual_gpu.cache import CACHE, digest, locked, run

NATIVE = Path(__file__).parent / "native"
OLDEST_GCC = 12  # The first with _Float16 on x86-64.

MACHINE_FLAGS = "-O3", "-march=native", "-fPIC", "-fno-strict-aliasing", "-pipe"
# PTX fuses a multiply and an add only where it says so, and its integers wrap.
HANDLER_FLAGS = *MACHINE_FLAGS, "-ffp-contract=off", "-fwrapv", "-w"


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
    if re.search(r"[\s:]", str(CACHE)):
        sys.exit(f"LD_PRELOAD cannot name {CACHE}: set XDG_CACHE_HOME to a path with no space.")


def _cuda_headers(python: Path) -> tuple[Path, Path]:
    """The runtime's, which come with torch, and the driver's, which come with Triton."""
    code = "import sys; print(*sys.path, sep='\\n')"
    folders = subprocess.check_output([python, "-c", code], text=True).splitlines()

    def find(header: str, package: str) -> Path:
        for folder in folders:
            if Path(folder, header).exists():
                return Path(folder, header)
        sys.exit(f"The virtual GPU needs {package}, which {python} lacks.")

    return (
        find("nvidia/cu13/include/cuda_runtime_api.h", "torch's build for CUDA 13"),
        find("triton/backends/nvidia/include/cuda.h", "Triton"),
    )


def _driver_stubs(header: Path) -> str:
    """C in which each of the driver's functions succeeds, unless the runtime defines it."""
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header.read_text())))
    aliases = (f'int {name}() __attribute__((weak, alias("succeed")));\n' for name in names)
    return "static int succeed() { return 0; }\n" + "".join(aliases)


def _as_one_file(pattern: str) -> str:
    """Compiled together, the sources parse their headers once and inline each other's calls."""
    return "".join(f'#include "{path}"\n' for path in sorted(NATIVE.glob(pattern)))


def _build(library: Path, runtime_header: Path, driver_header: Path) -> None:
    folder = library.parent
    (folder / "handlers").mkdir(parents=True, exist_ok=True)
    (folder / "stubs.c").write_text(_driver_stubs(driver_header))
    (folder / "machine.c").write_text(_as_one_file("machine/*.c"))
    (folder / "runtime.cpp").write_text(_as_one_file("runtime/*.cpp"))
    inlining = "-fno-semantic-interposition"
    run("gcc", *MACHINE_FLAGS, inlining, "-Wall", "-c", "stubs.c", "machine.c", cwd=folder)
    run("gcc", *HANDLER_FLAGS, NATIVE / "machine/handlers.h", "-o", "handlers.h.gch", cwd=folder)
    flags = "-O1", "-Wall", "-std=c++17", "-fPIC", inlining, "-shared"
    headers = f"-I{runtime_header.parent}", f"-I{driver_header.parent}"
    parts = "runtime.cpp", "machine.o", "stubs.o"
    run("g++", *flags, *headers, *parts, f"-Wl,-soname,{library.name}", "-o", "draft", cwd=folder)
    (folder / "draft").rename(library)


def built_library(python: Path) -> Path:
    """The library for these sources and this processor, built if it is the first time."""
    headers = _cuda_headers(python)
    sources = [path.read_text() for path in (Path(__file__), *sorted(NATIVE.glob("*/*")))]
    features = re.findall(r"flags.*", Path("/proc/cpuinfo").read_text())[0]
    library = CACHE / f"virtual-gpu-{digest(features, *sources)}" / "libcuda.so.1"
    with locked(library.parent):
        if not library.exists():
            _build(library, *headers)
    return library


def compile_handlers(source: Path, target: Path, library_folder: Path) -> None:
    """gcc takes the precompiled handlers.h from the library's folder, or else the header itself."""
    header = f"-I{library_folder}", f"-I{NATIVE / 'machine'}", "-include", "handlers.h"
    run("gcc", *HANDLER_FLAGS, *header, "-shared", source, "-lm", "-o", target)
