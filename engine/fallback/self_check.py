"""Compares a loaded model on the paged cache with its own forward pass."""

import itertools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache

from prong.kernels.tables import DRAW, pack

from ..device.transfer import to_device
from ..execution.capacity import Capacity
from ..plan import PAGE_SIZE, ForwardPlan
from .interface import use_attention
from .model import FallbackModel
from .runner import FallbackRunner

_ROWS = 3
# Where steps begin and end, all within one page. Short spans put most tokens beside another row's,
# which shows whatever passes between tokens other than through attention.
_CUTS = (0, 4, 5, 7, 8, 10)
# What rounding may account for.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


@torch.no_grad()
def disagreement(model: nn.Module, fallback: FallbackModel, dtype: torch.dtype) -> float:
    """The logits' error as a share of their spread, averaged over tokens."""
    device = next(model.parameters()).device
    # Low ids are the common tokens, on which rounding matters least.
    highest = min(fallback.layout.vocab_size, 4096)
    ids = np.random.default_rng(0).integers(highest // 8, highest, (_ROWS, _CUTS[-1]))
    expected = _own_logits(model, to_device(ids, device))
    found = _paged_logits(model, fallback, dtype, ids.tolist())
    # A model may rule tokens out with -inf or the least number.
    usable = expected > torch.finfo(dtype).min
    error, spread = (each.where(usable, 0).std(2) for each in (found - expected, expected))
    # Logits far from zero, such as GPT-2's, lose this much in their last rounding alone.
    floor = expected.where(usable, 0).abs().mean(2) * torch.finfo(dtype).eps / 4
    return float(((error - floor).clamp(min=0) / spread).mean())


def _own_logits(model: nn.Module, ids: Tensor) -> Tensor:
    """The model's own logits, in two passes, so that it reads its own cache too."""
    use_attention(model, "eager")
    early, late = ids.chunk(2, dim=1)
    first = model(input_ids=early, use_cache=True, return_dict=True)
    cache = {name: value for name, value in first.items() if isinstance(value, Cache)}
    second = model(input_ids=late, use_cache=True, return_dict=True, **cache)
    return torch.cat([first.logits, second.logits], 1).float()


def _paged_logits(
    model: nn.Module, fallback: FallbackModel, dtype: torch.dtype, ids: list[list[int]]
) -> Tensor:
    capacity = Capacity(_ROWS, _ROWS, PAGE_SIZE, _ROWS * PAGE_SIZE, draws=1, partials=64)
    exact = replace(fallback.description, fp8_cache=False)
    runner = FallbackRunner(model, fallback.layout, exact, capacity, dtype)
    steps = []
    for start, end in itertools.pairwise(_CUTS):
        plan = ForwardPlan(pages=list(range(_ROWS)))
        for row in range(_ROWS):
            plan.add_span(row, start, ids[row][start:end], owner=row)
        runner.forward(plan)
        draws = np.zeros(len(plan.token_ids), DRAW)
        draws["hidden"] = np.arange(len(draws))
        logits = torch.empty(len(draws), exact.vocab_size, device=runner.device)
        runner.decoder.score(logits, to_device(pack(draws, draws[:0], []), runner.device))
        steps.append(logits.view(_ROWS, end - start, -1))
    return torch.cat(steps, 1)
