"""The body of scripts/gpu: picks a GPU, prepares it, and becomes Python with the same arguments."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.virtual_gpu import DEFAULT_TARGET, TARGETS, build, environment
from tests.virtual_gpu.cache import CACHE


def card_name() -> str | None:
    """The machine's first card, if it has one."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    return answer.stdout.partition("\n")[0] if answer.returncode == 0 else None


def chosen_target() -> str:
    target = os.environ.get("VGPU_ARCH") or str(DEFAULT_TARGET)
    if target not in map(str, TARGETS):
        sys.exit(f"VGPU_ARCH is {target}, and must be one of {', '.join(map(str, TARGETS))}.")
    return target


def check_memory_size() -> None:
    size = os.environ.get("VGPU_MIB")
    if size and not (size.isascii() and size.isdigit()):
        sys.exit(f"VGPU_MIB is {size}, and must be a whole number.")


def interpreter() -> Path:
    """scripts/gpu starts this module with PRONG_GPU_PYTHON, if that is set."""
    if os.environ.get("PRONG_GPU_PYTHON"):
        return Path(sys.executable)
    # The environment comes without bytecode, and compiling torch anew takes many seconds.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(CACHE / "bytecode"))
    return environment.installed_python()


def plug_in(library: Path, target: str) -> None:
    """Sets the variables that put every later process on the virtual GPU."""
    hook = Path(__file__).parent / "hook"
    os.environ.update(
        VGPU_ARCH=target,
        LD_PRELOAD=str(library),
        TRITON_LIBCUDA_PATH=str(library.parent),
        PYTHONPATH=f"{hook}{os.pathsep}{os.environ['PYTHONPATH']}",
    )
    os.environ.setdefault("TRITON_CACHE_DIR", str(CACHE / "triton"))
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def main() -> None:
    card = None if os.environ.get("VGPU_ARCH") else card_name()
    if card:
        print(f"GPU: {card}", file=sys.stderr)
        python = interpreter()
    else:
        target = chosen_target()
        check_memory_size()
        build.check_machine()
        print(f"GPU: virtual, sm_{target}", file=sys.stderr)
        python = interpreter()
        plug_in(build.built_library(python), target)
    os.execv(python, [str(python), *sys.argv[1:]])


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"scripts/gpu could not set up: {error}")
