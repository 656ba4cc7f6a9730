"""Launches every kernel through Triton's real CUDA driver code, into a library that only looks.

`python -m tests.startup.fake_cuda CAPABILITY MODEL_FOLDER...` checks each launch, and prints JSON.
"""

import ctypes
import hashlib
import json
import re
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver

from prong.engine.config import EngineConfig
from prong.engine.execution.budget import fit_capacity
from prong.engine.execution.runner import Runner
from prong.engine.models.description import describe
from prong.engine.models.weights import allocate_weights
from prong.kernels import launch
from prong.kernels.cache import use_checked_cache

SOURCE = r"""
#include "cuda.h"
int shared_memory;
void (*on_launch)(const CUlaunchConfig *, int, void **);

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  *value = shared_memory;
  return 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return 0;
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)image;
  return __builtin_memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : 0;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return 0;
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return 0;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **values, void **more) {
  int early = config->numAttrs == 1 && config->attrs->value.programmaticStreamSerializationAllowed
              && config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  on_launch(config, early, values);
  return 0;
}
"""
# A cubin's record of one parameter: its ordinal, its offset, and flags that end with its size.
PARAMETER = re.compile(rb"\x04\x17\x0c\0\0\0\0\0(..)..(....)", re.DOTALL)
OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_int, ctypes.POINTER(ctypes.c_void_p)
)


def build_library(folder):
    """The functions that SOURCE leaves out do nothing, and succeed."""
    folder.mkdir(parents=True, exist_ok=True)
    include = driver.include_dirs[0]
    names = set(re.findall(r"\bcu[A-Z]\w+", Path(include, "cuda.h").read_text()))
    rest = "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
    (folder / "rest.c").write_text(rest)
    (folder / "driver.c").write_text(SOURCE)
    flags = ["-shared", "-fPIC", f"-I{include}", "-Wl,-soname,libcuda.so.1", "-olibcuda.so.1"]
    subprocess.run(["gcc", *flags, "driver.c", "rest.c"], cwd=folder, check=True)
    return {"TRITON_LIBCUDA_PATH": str(folder), "LD_LIBRARY_PATH": str(folder)}


def parameter_sizes(cubin):
    sizes = {
        int.from_bytes(ordinal, "little"): int.from_bytes(flags, "little") >> 18
        for ordinal, flags in PARAMETER.findall(cubin)
    }
    return [sizes[ordinal] for ordinal in range(len(sizes))]


def packed(value, size):
    if isinstance(value, float):
        return struct.pack("f", value)
    number = value.data_ptr() if isinstance(value, torch.Tensor) else value
    return number.to_bytes(size, "little", signed=True)


def main(capability, folders):
    report = {"launches": 0, "compiled": [], "gcc": 0}
    binaries, arrivals, sizes = set(), [], []

    def note_program(event, args):
        report["gcc"] += event == "subprocess.Popen" and "-shared" in args[1]

    def note_compile(*, src, cache_hit, **_):
        report["compiled"] += [] if cache_hit else [src.name]

    @OnLaunch
    def on_launch(config, early, values):
        found = [ctypes.string_at(values[at], size) for at, size in enumerate(sizes)]
        arrivals.append((config[:7], early, found))

    def checked_run(kernel, *args, grid, warmup, **options):
        compiled = real_run(kernel, *args, grid=grid, warmup=True, **options)
        sizes[:] = parameter_sizes(compiled.kernel)
        real_run(kernel, *args, grid=grid, warmup=warmup, **options)
        given = dict(zip(kernel.arg_names, args, strict=False)) | options
        kinds = compiled.src.signature
        # Triton adds two pointers to scratch memory, which Prong never provides.
        values = [*(given[name] for name in kinds if kinds[name] != "constexpr"), 0, 0]
        shape = [*(*grid, 1, 1)[:3], 32 * compiled.metadata.num_warps, 1, 1]
        assert arrivals.pop() == (
            [*shape, compiled.metadata.shared],
            capability >= 90,
            [packed(value, size) for value, size in zip(values, sizes, strict=True)],
        ), compiled.name
        binaries.add(compiled.kernel)
        report["launches"] += 1

    library = ctypes.CDLL("libcuda.so.1")
    ctypes.c_int.in_dll(library, "shared_memory").value = launch.SHARED_MEMORY[capability]
    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(
        on_launch, ctypes.c_void_p
    ).value
    sys.addaudithook(note_program)
    triton.knobs.compilation.listener = note_compile
    use_checked_cache()
    cuda = driver.CudaDriver()
    cuda.get_current_device = lambda: 0
    cuda.get_current_stream = lambda device: 0
    cuda.get_device_capability = lambda device: divmod(capability, 10)
    triton.runtime.driver.set_active(cuda)
    real_run, triton.JITFunction.run = triton.JITFunction.run, checked_run

    for folder in folders:
        # Host memory stands in for the device's. Nothing touches it, so it costs nothing.
        model, config = describe(Path(folder)), EngineConfig(folder, kv_cache_tokens=1024)
        capacity = fit_capacity(config, model, torch.bfloat16, False, 2**40)
        runner = Runner(model, allocate_weights(model, torch.bfloat16, "cpu"), capacity, None)
        with mock.patch.object(torch.Tensor, "is_cpu", False):
            runner.load_kernels()
    report["binaries"] = sorted(hashlib.sha256(each).hexdigest() for each in binaries)
    report["modules"] = sorted(sys.modules)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
