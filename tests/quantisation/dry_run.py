"""Compiles quantised steps for one GPU target: `python -m tests.quantisation.dry_run 90`."""

import os
import re
import sys
from dataclasses import replace

import torch

from builder.dry_gpu import check_shared_memory, compiled_kernels, pretend_gpu
from builder.precompile import common_model
from prong.engine.execution.buffers import Capacity
from prong.engine.execution.runner import Runner
from prong.engine.models.quantisation import Quantisation, Scheme
from prong.engine.models.weights import allocate_weights
from prong.engine.plan import ForwardPlan

capability = int(sys.argv[1])
pretend_gpu(capability)
# Each layer has its own format.
schemes = [Scheme("fp8", 128, 128, rounds_inputs=True), Scheme("gptq", 128, reordered=True)]
sizes = [16]
if os.environ.get("PRONG_ALL_TARGETS"):
    schemes += [Scheme("awq", 32)]
    sizes += [32, 64, 128, 256, 4096]
rules = tuple((re.compile(rf"model\.layers\.{at}\."), each) for at, each in enumerate(schemes))
model = replace(
    common_model(4096, 128),
    layers=len(rules),
    windows=(0,) * len(rules),
    quantisation=Quantisation(rules),
    fp8_cache=True,
)
weights = allocate_weights(model, torch.bfloat16, "meta")
runner = Runner(model, weights, Capacity(512, 16, 8192, 4096), None)
table = torch.empty(4, dtype=torch.int32, device="meta")
for tokens in (*sizes, 2048):
    runner.decoder.with_distinct_layers().forward(table, tokens)
at_start = len(list(compiled_kernels()))
for count in (3, 2000):
    runner.forward(ForwardPlan([0, 0, count, 0, 0], [5] * count, list(range(-(-count // 16)))))
assert len(list(compiled_kernels())) == at_start
check_shared_memory()

# What decides a sum's bits must be the same in every tile of a format: which values of K meet
# in one instruction, and in FP8 the instruction too.
kinds = {}
for kernel in compiled_kernels():
    if kernel.name == "_linear":
        form = next(value for value in kernel.src.constants.values() if isinstance(value, str))
        ptx, ir = kernel.asm["ptx"], kernel.asm["ttgir"]
        found = kinds.setdefault(form, set())
        if form == "fp8":
            found.update(re.findall(r"wgmma\.mma|tcgen05\.mma|\bmma\.sync", ptx))
        else:
            found.add(max(re.findall(r"kWidth = (\d+)", ir), default="2"))
assert all(len(found) == 1 for found in kinds.values()), kinds
assert {"fp8" if capability >= 89 else "fp8_weights", "int4"} <= kinds.keys()
