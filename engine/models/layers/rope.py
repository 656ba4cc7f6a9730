"""The rotary embedding's table of cosines and sines."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..config.attention import HeadShape
from ..config.rope import Rope


def rope_table(shape: HeadShape, length: int) -> Tensor:
    """float32 [rows, rotary_dim] on the CPU: a position's cosines, then its sines.

    Under LongRoPE the rows of short sequences come first, and then those of long ones.
    """
    rope = shape.rope
    parts = [(rope.short_context, rope.short_factors), (length, rope.long_factors)]
    # Angles are rounded to float32, as in training; float64 would differ at far positions.
    positions = partial(torch.arange, dtype=torch.float32, device="cpu")
    angles = torch.cat([positions(rows).outer(_frequencies(shape, each)) for rows, each in parts])
    return _as_rows(angles, rope)


def mrope_rows(shape: HeadShape, positions: Tensor, axes: Sequence[int]) -> Tensor:
    """Rows like the table's, for tokens whose `positions` are [tokens, 3]: a time, a row and a
    column. `axes` says by which of the three each pair of dimensions turns."""
    return _as_rows(positions[:, list(axes)].float() * _frequencies(shape, ()), shape.rope)


def _as_rows(angles: Tensor, rope: Rope) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.attention_factor)


def _frequencies(shape: HeadShape, factors: tuple[float, ...]) -> Tensor:
    """Radians a position, for each pair of dimensions."""
    rope = shape.rope
    pairs = torch.arange(shape.rotary_dim // 2, dtype=torch.float32, device="cpu")
    # Proportional rope keeps the fastest frequencies of a head that would turn in every column.
    width = shape.head_dim if rope.kind == "proportional" else shape.rotary_dim
    periods = rope.theta ** (2 * pairs / width)
    if factors:
        periods *= torch.tensor(factors, dtype=torch.float32, device="cpu")
    plain = 1.0 / periods
    if rope.kind == "llama3":
        turns = plain * rope.original_context / math.tau
        stretched_share = (rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns)
    elif rope.kind == "yarn":
        first, last = _yarn_blend(rope, width)
        stretched_share = (pairs - first) / ((last - first) or 1e-3)
    else:
        return plain / rope.factor
    return torch.lerp(plain, plain / rope.factor, stretched_share.clamp(0, 1))


def _yarn_blend(rope: Rope, head_dim: int) -> tuple[float, float]:
    """The pairs between which kept frequencies give way to stretched ones."""
    first, last = (
        head_dim / 2 * math.log(rope.original_context / (turns * math.tau), rope.theta)
        for turns in (rope.fast_turns, rope.slow_turns)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_dim - 1)
