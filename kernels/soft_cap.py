"""Squeezes logits, or attention's scores, into (-cap, cap)."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation

_BLOCK = 4096


@triton.jit
def capped(values, cap):
    """cap * tanh(values / cap)."""
    return cap * (2 * tl.sigmoid(values * (2 / cap)) - 1)


@triton.jit
def _soft_cap(logits, table, width, cap, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    await_inputs(EARLY)
    row = tl.program_id(0)
    if row < tl.load(table):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        at = logits + row.to(tl.int64) * width + columns
        values = tl.load(at, columns < width)
        tl.store(at, capped(values, cap), columns < width)


def _twin(logits: Tensor, table: Tensor, cap: float) -> None:
    logits[: table.numpy()[0]].div_(cap).tanh_().mul_(cap)


@operation(_twin)
def soft_cap(logits: Tensor, table: Tensor, cap: float) -> None:
    """logits = cap * tanh(logits / cap), in float32."""
    rows, width = logits.shape
    launch(_soft_cap, (rows, triton.cdiv(width, _BLOCK)), logits, table, width, cap, BLOCK=_BLOCK)
