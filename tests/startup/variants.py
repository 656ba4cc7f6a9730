"""Prints the variants that well-known models need and the default build lacks. Compiles nothing."""

import sys
import tempfile
from pathlib import Path

import torch
import triton

from builder.dry_gpu import dry_runner, pretend_gpu
from builder.precompile import wanted_models
from prong.engine.models.description import describe
from tests.startup.shapes import SHAPES, write_config


def variants(models):
    found = set()
    # A true result tells Triton that the hook has dealt with the compile.
    triton.knobs.runtime.jit_cache_hook = lambda *, key, fn, **_: found.add((fn.name, key)) or True
    for model, dtype in models:
        dry_runner(model, dtype).load_kernels()
    assert len(found) > 10
    return found


for capability in sys.argv[1:]:
    pretend_gpu(int(capability))
    built = variants(wanted_models([]))
    for name in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            model = describe(write_config(Path(folder), name))
        for variant in variants([(model, torch.bfloat16)]) - built:
            print(capability, name, *variant)
