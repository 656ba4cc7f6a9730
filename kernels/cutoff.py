"""The steps of a search for where a run's best values end, by count or by probability mass.

A run is a tuple that starts (values, length). `READ(run, index)` gives its values, and -inf for
those that it leaves out. A band is the values in [low, high). A cutoff is the (value, index) of the
last value that is kept: of equal values, the lowest indexes are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(2048)
# Blocks that are read at once, so that their waits overlap.
UNROLL = tl.constexpr(4)
PIVOTS = tl.constexpr(8)
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
# One program reads a whole run, with one configuration, so its sums have one order.
WARPS = 16


@triton.jit
def read(run, index):
    return tl.load(run[0] + index, index < run[1], -INF)


@triton.jit
def lane_maxima(run, READ: tl.constexpr):
    """The greatest value at each index modulo BLOCK."""
    greatest = tl.full((BLOCK,), -INF, tl.float32)
    for start in tl.range(0, run[1], BLOCK, loop_unroll_factor=UNROLL):
        greatest = tl.maximum(greatest, READ(run, start + tl.arange(0, BLOCK)))
    return greatest


@triton.jit
def _in_order(key):
    """The float at this place among all floats, from the least."""
    return tl.where(key >> 31 != 0, key ^ (1 << 31), ~key).to(tl.float32, bitcast=True)


@triton.jit
def lower_bound(run, k, READ: tl.constexpr):
    """A finite bound on the k best values: what k lanes' maxima reach, found a bit at a time."""
    maxima = lane_maxima(run, READ)
    key, bit = tl.zeros((), tl.uint32), tl.full((), 1 << 31, tl.uint32)
    while bit != 0:
        count = tl.sum((maxima >= _in_order(key | bit)).to(tl.int32))
        key = tl.where(count >= k, key | bit, key)
        bit = tl.where(count == k, 0, bit >> 1)
    return tl.maximum(_in_order(key), LOWEST)


@triton.jit
def _join_extents(least, greatest, count, next_least, next_greatest, next_count):
    return tl.minimum(least, next_least), tl.maximum(greatest, next_greatest), count + next_count


@triton.jit
def extent(run, band, READ: tl.constexpr):
    """The least, greatest and number of a band's values, or with None of all above -inf."""
    least, greatest = tl.full((BLOCK,), INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
    count = tl.zeros((BLOCK,), tl.int32)
    for start in tl.range(0, run[1], BLOCK, loop_unroll_factor=UNROLL):
        values = READ(run, start + tl.arange(0, BLOCK))
        if band is not None:
            values = tl.where((values >= band[0]) & (values < band[1]), values, -INF)
        least = tl.minimum(least, tl.where(values > -INF, values, INF))
        greatest = tl.maximum(greatest, values)
        count += (values > -INF).to(tl.int32)
    return tl.reduce((least, greatest, count), 0, _join_extents)


@triton.jit
def weigh(values, softmax):
    """Each value's mass under a softmax's (peak, inverse temperature), or with None its count."""
    if softmax is None:
        return tl.full((), 1, tl.float32)
    else:
        return tl.exp((values - softmax[0]) * softmax[1])


@triton.jit
def _add_from(sums, weights, values, pivot):
    """Adds the weights of the values that reach a pivot, in two instructions to where's three."""
    return tl.inline_asm_elementwise(
        "{ .reg .pred reaches; setp.ge.f32 reaches, $3, $4; @reaches add.rn.f32 $0, $0, $2; }",
        "=f,0,f,f,f", [sums, weights, values, pivot], tl.float32, is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def narrow(run, low, top, goal, share, softmax, READ: tl.constexpr, UNROLL: tl.constexpr = UNROLL):
    """Cuts the values from `low` up into bands, at even steps to `top`, which must be greater.

    Returns the band in which the best values' weight reaches the goal, the weight above that band,
    and the goal, which is lowered to `share` of all these values' weight.
    """
    # Tuples, since a second axis would send the values through shared memory.
    pivots = (low,)  # type: tuple
    sums = (tl.zeros((BLOCK,), tl.float32),)  # type: tuple
    for step in tl.static_range(1, PIVOTS):
        pivot = tl.minimum(low * (1 - step / PIVOTS) + top * (step / PIVOTS), top)
        # Between neighbouring floats, a step can round to nothing.
        pivots += (tl.where(pivot > low, pivot, top),)
        sums += (sums[0],)
    for start in tl.range(0, run[1], BLOCK, loop_unroll_factor=UNROLL):
        values = READ(run, start + tl.arange(0, BLOCK))
        weights = weigh(values, softmax)
        added = ()  # type: tuple
        for step in tl.static_range(PIVOTS):
            added += (_add_from(sums[step], weights, values, pivots[step]),)
        sums = added

    goal = tl.minimum(goal, share * tl.sum(sums[0]))
    high, above = INF, 0.0
    for step in tl.static_range(1, PIVOTS):
        from_pivot = tl.sum(sums[step])
        enough = from_pivot >= goal
        low = tl.where(enough, tl.maximum(low, pivots[step]), low)
        high = tl.where(enough, high, tl.minimum(high, pivots[step]))
        above = tl.where(enough, above, tl.maximum(above, from_pivot))
    return low, high, above, goal


@triton.jit
def find_tie(run, value, rank, READ: tl.constexpr):
    """The index at which a value occurs for the `rank`th time. It must occur that often."""
    start, here = tl.full((), -BLOCK, tl.int32), tl.zeros((), tl.int32)
    while (here < rank) & (start < run[1]):
        start, rank = start + BLOCK, rank - here
        here = tl.sum((READ(run, start + tl.arange(0, BLOCK)) == value).to(tl.int32))
    before = tl.cumsum((READ(run, start + tl.arange(0, BLOCK)) == value).to(tl.int32), 0) < rank
    return start + tl.sum(before.to(tl.int32))


@triton.jit
def is_cut(values, index, cutoff, last):
    """False for NaN, which must reach the pick to be reported."""
    return (values < cutoff) | ((values == cutoff) & (index > last))


def best_indexes(values: Tensor, k: int) -> Tensor:
    """The twin of a cutoff by count: ascending indexes of at most k values above -inf."""
    cutoff = values.topk(min(k, len(values)), sorted=False).values.min()
    kept = torch.nonzero(values >= cutoff if cutoff > -torch.inf else values > cutoff)[:, 0]
    return kept[values[kept].argsort(descending=True, stable=True)[:k].sort().values]
