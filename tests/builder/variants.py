"""Prints the variants that well-known models need and the default build lacks. Compiles nothing.

python -m tests.builder.variants CAPABILITY...
"""

import sys
import tempfile
from pathlib import Path

import torch
import triton

from builder.common_cards import common_cards
from builder.dry_gpu import dry_runner, pretend_gpu
from builder.precompile import wanted_models
from prong.engine.config import EngineConfig
from prong.engine.execution.capacity import Capacity
from prong.engine.fallback.runner import FallbackRunner
from prong.engine.model_parts import find_parts
from tests.builder.shapes import SHAPES
from tests.engine.models.test_description import write_config


def variants(runner):
    found = set()
    # A true result tells Triton that the hook has dealt with the compile.
    triton.knobs.runtime.jit_cache_hook = lambda *, key, fn, **_: found.add((fn.name, key)) or True
    runner.load_kernels()
    assert len(found) > 10
    return found


def runner_of(fields):
    with tempfile.TemporaryDirectory() as folder:
        config = EngineConfig(str(write_config(Path(folder), **fields)))
        found = find_parts(config)
        model, fallback = found.model, found.fallback
    if fallback is None:
        return dry_runner(model, config)
    with torch.device("meta"):
        module = fallback.model_class._from_config(fallback.config, dtype=torch.bfloat16).eval()
    return FallbackRunner(module, fallback.layout, model, Capacity(9, 9, 99, 99), torch.bfloat16)


common = [dry_runner(*each) for each in wanted_models([])]
known = {name: runner_of(fields) for name, fields in SHAPES.items()}
for capability in sys.argv[1:]:
    built, needed = set(), {}
    for card in common_cards(int(capability)):
        pretend_gpu(card)
        built = built.union(*map(variants, common))
        needed |= {(card.name, name): variants(runner) for name, runner in known.items()}
    for names, wanted in needed.items():
        for variant in wanted - built:
            print(*names, *variant)
