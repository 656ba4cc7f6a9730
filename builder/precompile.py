"""Fills TRITON_CACHE_DIR for every supported GPU, on a machine that has none.

With no model it compiles what the common ones need. A named one is read with the worker's own
settings, such as DTYPE, MODEL_REVISION and HF_TOKEN. A worker compiles whatever else its model
needs as it starts, and the cache can always be thrown away. A named model gets the kernels of
LoRA too, since adapters are chosen after the build.
"""

import argparse
import ctypes
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import triton
from triton.backends.nvidia import driver
from triton.runtime.jit import JITCallable

from builder.common_cards import common_cards
from builder.common_models import common_parts, is_often_adapted
from builder.dry_gpu import check_shared_memory, compiled_kernels, dry_parts, pretend_gpu
from prong.config.settings import Settings
from prong.engine.errors import StartupError
from prong.engine.model_parts import ModelParts, find_parts
from prong.kernels.cards import SHARED_MEMORY

# A model's parts, and whether to compile for LoRA adapters on it.
Wanted = list[tuple[ModelParts, bool]]


def wanted_models(names: list[str]) -> Wanted:
    if not names:
        return [(parts, is_often_adapted(parts.model)) for parts in common_parts()]
    settings = Settings.read().engine_config(on_platform=False)
    return [(find_parts(replace(settings, model=name)), True) for name in names]


def _build_launchers() -> None:
    """Builds Triton's C module for each kernel signature, which would cost a new worker seconds.
    They link by name to the driver's library, so an empty one stands in for it here."""
    header = Path(driver.include_dirs[0], "cuda.h").read_text()
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header)))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        subprocess.run(
            ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library],
            input="".join(f"int {name}(void) {{ return 1; }}\n" for name in names).encode(),
            check=True,
        )
        ctypes.CDLL(str(library))
        triton.knobs.nvidia.libcuda_path = folder
        driver.CudaUtils()
        # From 3.7, the module above launches every kernel.
        for kernel in compiled_kernels() if hasattr(driver, "make_launcher") else ():
            driver.CudaLauncher(kernel.src, kernel.metadata)


def _parse_one_at_a_time() -> None:
    """Before Python 3.11.8, `ast.parse` raises SystemError if another thread parses meanwhile."""
    lock, unlocked = threading.RLock(), JITCallable.parse

    def parse(kernel: JITCallable) -> object:
        with lock:
            return unlocked(kernel)

    JITCallable.parse = parse


def compile_for(capability: int, wanted: Wanted, threads: int = 1) -> int:
    """Compiles the models' kernels, and counts them. This process can launch none afterwards."""
    _parse_one_at_a_time()
    for card in common_cards(capability):
        pretend_gpu(card)
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
            for parts, lora in wanted:
                for each in dry_parts(parts, lora):
                    each.load_kernels()
    check_shared_memory()
    _build_launchers()
    return len(list(compiled_kernels()))


def main() -> None:
    parser = argparse.ArgumentParser("python -m builder.precompile", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    every = list(SHARED_MEMORY)
    parser.add_argument("--targets", nargs="+", type=int, choices=every, default=every)
    arguments = parser.parse_args()
    targets, cores = arguments.targets, len(os.sched_getaffinity(0))
    processes = min(len(targets), cores)
    work = partial(compile_for, wanted=wanted_models(arguments.models), threads=cores // processes)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes, context, max_tasks_per_child=1) as pool:
        for capability, count in zip(targets, pool.map(work, targets), strict=True):
            print(f"sm_{capability}: {count} kernels", flush=True)


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        sys.exit(f"Cannot compile the kernels: {error}")
