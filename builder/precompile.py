"""Fills TRITON_CACHE_DIR for every supported GPU, on a machine that has none.

    python -m builder.precompile [MODEL ...]

With no model it compiles what the usual 16-bit models need. A named one is read with the worker's
own settings, such as DTYPE, MODEL_REVISION and HF_TOKEN. A worker compiles whatever else its model
needs as it starts, and the cache can always be thrown away.
"""

import ctypes
import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import orjson
import torch
import triton
from triton.backends.nvidia import driver

from builder.dry_gpu import check_shared_memory, compiled_kernels, dry_runner, pretend_gpu
from prong.engine.errors import StartupError
from prong.engine.execution.budget import choose_dtype
from prong.engine.loading import read_model
from prong.engine.models.description import ModelDescription, describe
from prong.kernels.launch import SHARED_MEMORY
from prong.settings import Settings

# Kernels take widths at run time, so these stand for every model that is near one of them.
_HIDDEN_SIZES = (576, 896, 1536, 2048, 3072, 4096, 8192)
_HEAD_DIMS = (64, 128)
# Families with other heads, ropes or norms. All are published in bfloat16.
_OTHER_MODELS: list[dict[str, object]] = [
    {"model_type": "gemma3_text", "hidden_size": 1152},
    {"model_type": "gemma3_text", "hidden_size": 5376, "head_dim": 128},
    {"model_type": "gemma4_text", "hidden_size": 2560},
    {"model_type": "phi3"},
    {"model_type": "phi3", "num_attention_heads": 24, "partial_rotary_factor": 0.75},
]


def _described(config: Mapping[str, object]) -> ModelDescription:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes(orjson.dumps(config))
        return describe(Path(folder))


def common_model(hidden_size: int, head_dim: int) -> ModelDescription:
    heads = hidden_size // head_dim
    config = {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": hidden_size,
        "intermediate_size": 3 * hidden_size,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": 1 if heads % 4 else heads // 4,
        "head_dim": head_dim,
        "max_position_embeddings": 16_384,
    }
    return _described(config)


def wanted_models(names: list[str]) -> list[tuple[ModelDescription, torch.dtype]]:
    if not names:
        shapes = itertools.product(_HIDDEN_SIZES, _HEAD_DIMS)
        models = list(itertools.starmap(common_model, shapes))
        others = [(_described(config), torch.bfloat16) for config in _OTHER_MODELS]
        return [*itertools.product(models, (torch.bfloat16, torch.float16)), *others]
    wanted = []
    settings = Settings.read().engine_config(on_platform=False)
    for name in names:
        config = replace(settings, model=name)
        model, _ = read_model(config)
        wanted.append((model, choose_dtype(config, model, torch.device("cuda"))))
    return wanted


def _build_launchers() -> None:
    """Triton 3.6 builds a C module for each kernel signature, which would cost a new worker
    seconds. They link by name to the driver's library, so an empty one stands in for it here."""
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
        for kernel in compiled_kernels():
            driver.CudaLauncher(kernel.src, kernel.metadata)


def compile_for(capability: int, wanted: list[tuple[ModelDescription, torch.dtype]]) -> int:
    triton.knobs.compilation.store_binary_only = True
    pretend_gpu(capability)
    for model, dtype in wanted:
        dry_runner(model, dtype).load_kernels()
    check_shared_memory()
    _build_launchers()
    return len(list(compiled_kernels()))


def main(names: list[str]) -> None:
    context, wanted = multiprocessing.get_context("spawn"), wanted_models(names)
    workers = min(len(SHARED_MEMORY), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        counts = pool.map(compile_for, SHARED_MEMORY, itertools.repeat(wanted))
        for capability, count in zip(SHARED_MEMORY, counts, strict=True):
            print(f"sm_{capability}: {count} kernels")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except StartupError as error:
        sys.exit(f"Cannot compile the kernels: {error}")
