"""Finds where a run's best values end, by count or by probability mass, without sorting it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tables import mask_bits

BLOCK = tl.constexpr(2048)
PIVOTS = tl.constexpr(8)
INF = tl.constexpr(float("inf"))
# One program reads a whole run, with one configuration, so its sums have one order.
WARPS = 16


@triton.jit
def read(run, index, STRIDE: tl.constexpr, MASKED: tl.constexpr):
    """A run is (values, length, table, mask_at, excluded_bit). What it leaves out reads as -inf."""
    values = tl.load(run[0] + index * STRIDE, index < run[1], -INF)
    if MASKED:
        values = tl.where(mask_bits(run[2], run[3], index, index < run[1]) == run[4], -INF, values)
    return values


@triton.jit
def extent(run, STRIDE: tl.constexpr, MASKED: tl.constexpr):
    """The least and greatest of the values above -inf, and their number."""
    least, greatest = tl.full((BLOCK,), INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
    count = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, run[1], BLOCK, num_stages=4):
        values = read(run, start + tl.arange(0, BLOCK), STRIDE, MASKED)
        present = values > -INF
        least = tl.where(present, tl.minimum(least, values), least)
        greatest = tl.where(present, tl.maximum(greatest, values), greatest)
        count += present.to(tl.float32)
    return tl.min(least), tl.max(greatest), tl.sum(count)


@triton.jit
def _weigh(values, peak, inverse_temperature, BY_MASS: tl.constexpr):
    if BY_MASS:
        return tl.exp((values - peak) * inverse_temperature)
    else:
        return 1.0


@triton.jit
def find_cutoff(
    run,
    goal,
    inverse_temperature,
    BY_MASS: tl.constexpr,
    STRIDE: tl.constexpr,
    MASKED: tl.constexpr,
):
    """The fewest best values that reach `goal`: a count, or a share of the softmax's mass.

    Returns (value, index) of the last one kept; of equal values the lowest indexes are kept.
    Each pass narrows [low, high), which holds that value, to one of eight parts.
    """
    low, top, reached = extent(run, STRIDE, MASKED)
    peak, length = top, run[1]
    if BY_MASS:
        mass = tl.zeros((BLOCK,), tl.float32)
        for start in tl.range(0, length, BLOCK, num_stages=4):
            values = read(run, start + tl.arange(0, BLOCK), STRIDE, MASKED)
            mass += _weigh(values, peak, inverse_temperature, True)
        reached = tl.sum(mass)
        goal *= reached

    high, above = tl.full((), INF, tl.float32), tl.zeros((), tl.float32)
    share = (tl.arange(0, PIVOTS) + 1).to(tl.float32) / PIVOTS
    while (low < top) & (top < INF) & (reached > goal):
        pivots = tl.minimum(tl.maximum(low * (1 - share) + top * share, low), top)
        weights = tl.zeros((PIVOTS, BLOCK), tl.float32)
        least, greatest = tl.full((BLOCK,), INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
        for start in tl.range(0, length, BLOCK, num_stages=4):
            values = read(run, start + tl.arange(0, BLOCK), STRIDE, MASKED)
            wide = values[None, :]
            weights += tl.where(
                wide >= pivots[:, None], _weigh(wide, peak, inverse_temperature, BY_MASS), 0
            )
            between = (values >= low) & (values < high)
            least = tl.where(between, tl.minimum(least, values), least)
            greatest = tl.where(between, tl.maximum(greatest, values), greatest)
        from_pivot = tl.sum(weights, 1)
        enough = from_pivot >= goal
        reached = tl.min(tl.where(enough, from_pivot, reached))
        above = tl.max(tl.where(enough, above, from_pivot))
        high = tl.min(tl.where(enough, high, pivots))
        low = tl.maximum(tl.max(tl.where(enough, pivots, low)), tl.min(least))
        top = tl.minimum(tl.max(greatest), high)

    last = length
    each = _weigh(low, peak, inverse_temperature, BY_MASS)
    if (reached > goal) & (reached - each >= goal):
        wanted = tl.maximum(tl.ceil((goal - above) / each), 1.0)
        seen, last = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
        for start in range(0, length, BLOCK):
            index = start + tl.arange(0, BLOCK)
            tied = (read(run, index, STRIDE, MASKED) == low).to(tl.int32)
            rank = seen + tl.cumsum(tied, 0)
            last = tl.maximum(last, tl.max(tl.where((tied != 0) & (rank <= wanted), index, 0)))
            seen += tl.sum(tied)
    return low, last


@triton.jit
def is_cut(values, index, cutoff, last):
    """False for NaN, which must reach the pick to be reported."""
    return (values < cutoff) | ((values == cutoff) & (index > last))


def best_indexes(values: Tensor, k: int) -> Tensor:
    """The twin of a cutoff by count: ascending indexes of at most k values above -inf."""
    cutoff = values.topk(min(k, len(values)), sorted=False).values.min()
    kept = torch.nonzero(values >= cutoff if cutoff > -torch.inf else values > cutoff)[:, 0]
    return kept[values[kept].argsort(descending=True, stable=True)[:k].sort().values]
