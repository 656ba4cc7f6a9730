"""Compiles the dense families' steps for one GPU target: `python -m tests.models.dry_dense 90`."""

import os
import re
import sys
import tempfile
from pathlib import Path

import orjson
import torch

from builder.dry_gpu import check_shared_memory, compiled_kernels, pretend_gpu
from prong.engine.config import EngineConfig
from prong.engine.execution.buffers import Capacity
from prong.engine.execution.runner import Runner
from prong.engine.models.description import describe
from prong.engine.models.weights import allocate_weights
from prong.engine.plan import ForwardPlan, RowFill
from tests.models.published import PUBLISHED

pretend_gpu(int(sys.argv[1]))
cases = [("gemma-4-E2B", torch.bfloat16, "auto")]
if os.environ.get("PRONG_ALL_TARGETS"):
    cases += [
        ("gemma-4-26B-A4B", torch.bfloat16, "fp8"),
        ("gemma-4-31B", torch.float32, "auto"),
        ("Phi-4-mini", torch.bfloat16, "auto"),
        ("Phi-3-mini-128k", torch.float16, "auto"),
    ]

for name, dtype, cache in cases:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes(orjson.dumps(PUBLISHED[name]))
        model = describe(Path(folder), EngineConfig("", kv_cache_dtype=cache))
    capacity = Capacity(512, 16, 2048, 2048, window=model.window, window_pages=100)
    runner = Runner(model, allocate_weights(model, dtype, "meta"), capacity, None)
    table = torch.empty(4, dtype=torch.int32, device="meta")
    runner.decoder.with_distinct_layers().forward(table, 16)
    at_start = len(list(compiled_kernels()))
    runner.forward(ForwardPlan([0, 0, 3, 0, 0], [5] * 3, [0], [RowFill([1], [0], [2])], [2]))
    assert len(list(compiled_kernels())) == at_start
    runner.decoder.score(torch.empty(16, model.vocab_size, device="meta"), table)
check_shared_memory()

# Masked and unmasked tiles of keys must add their weights in one order, which the layout fixes.
for kernel in compiled_kernels():
    if kernel.name == "_attend":
        pattern = r"addf[^}]*tt\.reduce\.return[^}]*}\) : \((.*?)\) ->"
        sums = re.findall(pattern, kernel.asm["ttgir"])
        assert len(sums) >= 2 and len(set(sums)) == 1, sums
