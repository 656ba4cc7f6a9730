"""Compiles a model of each kind for a GPU that is not there, and checks what fixes the bits.

python -m tests.builder.layouts CAPABILITY
"""

import re
import sys
from collections import defaultdict

from builder.common_cards import common_cards
from builder.common_models import described
from builder.dry_gpu import check_shared_memory, compiled_kernels, dry_runner, pretend_gpu
from prong.engine.config import EngineConfig
from tests.builder.shapes import SHAPES

pretend_gpu(common_cards(int(sys.argv[1]))[-1])
for name in (
    "qwen3-8b", "qwen3-8b-int4", "qwen3-30b-a3b-nvfp4", "qwen3.5-35b-a3b-fp8", "gpt-oss-120b",
    "gemma-4-E2B",
):  # fmt: skip
    dry_runner(described(SHAPES[name]), EngineConfig(name)).load_kernels()
check_shared_memory()

kinds = defaultdict(set)
for kernel in compiled_kernels():
    ptx, ir = kernel.asm["ptx"], kernel.asm["ttgir"]
    if kernel.name == "_delta_rule":
        assert "cp.async" in ptx, "its loop fetches no token ahead"
    elif kernel.name in ("_linear", "_expert_linear"):
        # The same values of K must meet in one instruction, and in FP8 in the same instruction.
        form = next(value for value in kernel.src.constants.values() if isinstance(value, str))
        if form == "fp8":
            kinds[form].update(re.findall(r"wgmma\.mma|tcgen05\.mma|\bmma\.sync", ptx))
        else:
            kinds[form].add(max(re.findall(r"kWidth = (\d+)", ir), default="2"))
assert len(kinds) == 5 and all(len(each) == 1 for each in kinds.values()), kinds
