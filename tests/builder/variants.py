"""Prints the variants that well-known models need and the default build lacks. Compiles nothing.

python -m tests.builder.variants CAPABILITY...
"""

import sys
import tempfile
from pathlib import Path

import torch
import triton

from builder.common_cards import common_cards
from builder.dry_gpu import dry_parts, pretend_gpu
from builder.precompile import wanted_models
from prong.engine.config import EngineConfig
from prong.engine.execution.capacity import Capacity
from prong.engine.fallback.runner import FallbackRunner
from prong.engine.model_parts import find_parts
from tests.builder.shapes import SHAPES
from tests.engine.models.test_description import write_config


def variants(parts):
    found = set()
    # A true result tells Triton that the hook has dealt with the compile.
    triton.knobs.runtime.jit_cache_hook = lambda *, key, fn, **_: found.add((fn.name, key)) or True
    for each in parts:
        each.load_kernels()
    assert len(found) > 10
    return found


def parts_of(fields):
    with tempfile.TemporaryDirectory() as folder:
        # A hybrid drafts with its MTP head by default.
        found = find_parts(
            EngineConfig(str(write_config(Path(folder), mtp_num_hidden_layers=1, **fields)))
        )
        model, fallback = found.model, found.fallback
    if fallback is None:
        return dry_parts(found, lora=False)
    with torch.device("meta"):
        module = fallback.model_class._from_config(fallback.config, dtype=torch.bfloat16).eval()
    return [FallbackRunner(module, fallback.layout, model, Capacity(9, 9, 99, 99), torch.bfloat16)]


common = [dry_parts(parts, lora=False) for parts, _ in wanted_models([])]
known = {name: parts_of(fields) for name, fields in SHAPES.items()}
for capability in sys.argv[1:]:
    built, needed = set(), {}
    for card in common_cards(int(capability)):
        pretend_gpu(card)
        built = built.union(*map(variants, common))
        needed |= {(card.name, name): variants(parts) for name, parts in known.items()}
    for names, wanted in needed.items():
        for variant in wanted - built:
            print(*names, *variant)
