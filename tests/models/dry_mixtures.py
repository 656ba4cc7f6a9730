"""Compiles steps with experts for one GPU target: `python -m tests.models.dry_mixtures 90`."""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from builder.dry_gpu import check_shared_memory, compiled_kernels, pretend_gpu
from prong.engine.device.graphs import buckets
from prong.engine.execution.buffers import Capacity
from prong.engine.execution.runner import Runner
from prong.engine.models.description import describe
from prong.engine.models.quantisation import Quantisation, Scheme
from prong.engine.models.weights import allocate_weights

pretend_gpu(int(sys.argv[1]))
# The format of each layer's experts.
models, sizes = {"gpt_oss": [Scheme("mxfp4", 32), None]}, [16]
if os.environ.get("PRONG_ALL_TARGETS"):
    fp8 = Scheme("fp8", 128, 128, rounds_inputs=True)
    models, sizes = models | {"qwen3_moe": [None, fp8, Scheme("awq", 128)]}, buckets(8192)

for family, schemes in models.items():
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_type": family, "num_hidden_layers": len(schemes)}
        Path(folder, "config.json").write_text(json.dumps(config))
        model = describe(Path(folder))
    rules = [(re.compile(rf".*\.{at}\.mlp\.experts"), each) for at, each in enumerate(schemes)]
    model = replace(model, quantisation=Quantisation(tuple(rules)))
    weights = allocate_weights(model, torch.bfloat16, "meta")
    decoder = Runner(model, weights, Capacity(512, 16, 8192, 8192), None).decoder
    table = torch.empty(4, dtype=torch.int32, device="meta")
    for tokens in sizes:
        decoder.with_distinct_layers().forward(table, tokens)
        at_start = len(list(compiled_kernels()))
        decoder.forward(table, tokens)
        assert len(list(compiled_kernels())) == at_start
check_shared_memory()

# What decides a sum's bits must be the same in every tile of a format: which values of K meet
# in one instruction, and in FP8 the instruction too.
kinds = defaultdict(set)
for kernel in compiled_kernels():
    if kernel.name == "_expert_linear":
        form = next(value for value in kernel.src.constants.values() if isinstance(value, str))
        if form == "fp8":
            kinds[form].update(
                re.findall(r"wgmma\.mma|tcgen05\.mma|\bmma\.sync", kernel.asm["ptx"])
            )
        else:
            kinds[form].add(max(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]), default="2"))
assert {"plain", "mxfp4"} <= kinds.keys() and all(len(each) == 1 for each in kinds.values()), kinds
