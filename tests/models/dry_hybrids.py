"""Compiles a hybrid's steps for one GPU target: `python -m tests.models.dry_hybrids 90`."""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from builder.dry_gpu import check_shared_memory, compiled_kernels, pretend_gpu
from prong.engine.device.graphs import bucket
from prong.engine.execution.buffers import Capacity
from prong.engine.execution.runner import Runner
from prong.engine.models.description import describe
from prong.engine.models.weights import allocate_weights
from prong.engine.plan import EMPTY_STATE, ForwardPlan

pretend_gpu(int(sys.argv[1]))
cases, sizes = [("qwen3_5", torch.bfloat16)], [1, 16]
if os.environ.get("PRONG_ALL_TARGETS"):
    cases, sizes = [*cases, ("qwen3_next", torch.float16)], [*sizes, 17, 5000]

for family, dtype in cases:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": family}))
        model = describe(Path(folder))
    capacity = Capacity(512, 16, 8192, 8192, states=20)
    runner = Runner(model, allocate_weights(model, dtype, "meta"), capacity, None)
    table = torch.empty(4, dtype=torch.int32, device="meta")
    for count in sizes:
        runner.decoder.with_distinct_layers().forward(table, bucket(count, capacity.tokens))
        at_start = len(list(compiled_kernels()))
        pages, side = list(range(-(-count // 16))), [EMPTY_STATE, 0, 0, 0]
        runner.forward(ForwardPlan([0, 0, count, 0, 0], [5] * count, pages, side=side))
        assert len(list(compiled_kernels())) == at_start
check_shared_memory()

# One compiled loop serves every step and dtype, and fetches its tokens ahead.
(rule,) = (kernel for kernel in compiled_kernels() if kernel.name == "_delta_rule")
assert "cp.async" in rule.asm["ptx"]
assert sum(kernel.name == "_convolve" for kernel in compiled_kernels()) == len(cases)
