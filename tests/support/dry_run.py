"""Runs real steps on meta tensors for one GPU target: `python -m tests.support.dry_run 90`."""

import re
import sys
from dataclasses import replace

import torch

from builder.dry_gpu import check_shared_memory, compiled_kernels, dry_runner, pretend_gpu
from builder.precompile import common_model
from prong.engine.plan import FREE, BeamDraw, BeamRows, DrawPlan, ForwardPlan, RowFill, Rule
from prong.engine.token_mask import mask_of

pretend_gpu(int(sys.argv[1]))
model = replace(common_model(4096, 128), windows=(100,))
runner = dry_runner(model, torch.bfloat16)
runner.load_kernels()
at_start = len(list(compiled_kernels()))
assert at_start > 20

mask = mask_of([1], model.vocab_size)
for count in (1, 7, 16, 17, 100, 300, 1280, 9000):
    pages = list(range(-(-count // 16)))
    runner.forward(
        ForwardPlan([0, 0, count, 0, 0], [5] * count, pages, [RowFill([1, 2], pages, [])])
    )
    plan = DrawPlan([0, 0, 1, FREE, 0] * count, [Rule(temperature=1, top_logprobs=1)] * count)
    width = min(count, 1024)
    plan.beams = [BeamDraw(0, BeamRows(list(range(width)), 0, count), [0], [mask], 1, None, [1])]
    runner.sampler.launch(plan)
assert len(list(compiled_kernels())) == at_start

# The other head sizes and dtypes change only these kernels' tiles.
for head_dim, dtype in [
    (64, torch.float16),
    (80, torch.bfloat16),
    (256, torch.bfloat16),
    (128, torch.float32),
]:
    other = dry_runner(common_model(1024, head_dim), dtype)
    other.forward(ForwardPlan([0, 0, 1, 0, 0], [5], [0]))
check_shared_memory()

# Masked and unmasked tiles of keys must add their weights in one order, which the layout fixes.
for kernel in compiled_kernels():
    if kernel.name == "_attend":
        sums = re.findall(
            r"addf[^}]*tt\.reduce\.return[^}]*}\) : \((.*?)\) ->", kernel.asm["ttgir"]
        )
        assert len(sums) >= 2 and len(set(sums)) == 1, sums
