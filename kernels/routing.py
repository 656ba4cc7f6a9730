"""Sends each token to its best experts, and adds up what they return.

A pair is a token and one of its experts: pair `token * chosen + place`, best expert first. Pairs
join an expert's list in any order, which is harmless: a row's bits do not depend on its place in
a tile, and results are stored by pair.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation
from .norm import load_factors, normalised, rounding, row_configuration, store_normalised
from .operands import Staging


class Routes(NamedTuple):
    """Which tokens go to which experts. A pair is token * chosen + the expert's rank for it."""

    counts: Tensor  # int32 [experts]: zero before `route`, and again after `combine`
    pairs: Tensor  # int32 [experts, most tokens]: each row begins with that expert's pairs
    shares: Tensor  # float32 [most tokens, chosen]: the weight of each pair in its token's sum


def expert_block(experts: int) -> int:
    """The block that holds the experts: one size for all published models, to share kernels."""
    return max(512, triton.next_power_of_2(experts))


@triton.jit(do_not_specialize=["experts", "room", "chosen", "renormalise"])
def _route(
    logits, counts, pairs, shares, expert_scales, table, experts, room, chosen, renormalise, gain,
    EXPERTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token = tl.program_id(0)
    if token < tl.load(table):
        ids = tl.arange(0, EXPERTS)
        scores = tl.load(logits + token * experts + ids, ids < experts, float("-inf")) * gain
        # NaN ranks first: its token still takes distinct, real experts, and its shares are NaN.
        keys = tl.where(scores == scores, scores, float("inf"))
        places = tl.full((EXPERTS,), -1, tl.int32)
        for place in range(chosen):
            free = places < 0
            best = tl.max(tl.where(free, keys, float("-inf")))
            winner = tl.min(tl.where(free & (keys == best), ids, EXPERTS))
            places = tl.where(ids == winner, place, places)
        taken, pair = places >= 0, token * chosen + places
        turn = tl.atomic_add(counts + ids, 1, taken, sem="relaxed")
        odds = tl.exp(scores - tl.max(keys))
        total = tl.sum(tl.where(taken | (renormalise == 0), odds, 0.0))
        if expert_scales is not None:
            odds *= tl.load(expert_scales + ids, taken, 0.0).to(tl.float32)
        tl.store(shares + pair, odds / total, taken)
        tl.store(pairs + ids * room + turn, pair, taken)


def _route_in_torch(
    logits: Tensor,
    routes: Routes,
    table: Tensor,
    renormalise: bool,
    gain: float = 1.0,
    expert_scales: Tensor | None = None,
) -> None:
    count, chosen = table.numpy()[0], routes.shares.shape[1]
    scores, ids = (logits[:count] * gain).sort(dim=1, descending=True, stable=True)
    routes.shares[:count] = (scores[:, :chosen] if renormalise else scores).softmax(1)[:, :chosen]
    if expert_scales is not None:
        routes.shares[:count] *= expert_scales[ids[:, :chosen]]
    experts, pairs = ids[:, :chosen].flatten().sort()
    routes.counts.add_(experts.bincount(minlength=len(routes.counts)))
    turns = torch.arange(len(pairs)) - torch.searchsorted(experts, experts)
    routes.pairs[experts, turns] = pairs.int()


@operation(_route_in_torch)
def route(
    logits: Tensor,
    routes: Routes,
    table: Tensor,
    renormalise: bool,
    gain: float = 1.0,
    expert_scales: Tensor | None = None,
) -> None:
    """Chooses each token's experts. logits: float32 [tokens, experts]; ties go to the lowest id.
    The shares are a softmax of logits * gain over all experts or, with `renormalise`, over the
    chosen ones, each times its expert's scale."""
    experts, room = routes.pairs.shape
    launch(
        _route, (len(logits),), logits, *routes, expert_scales, table, experts, room,
        routes.shares.shape[1], int(renormalise), gain, EXPERTS=expert_block(experts), num_warps=1,
    )  # fmt: skip


class NextNorm(NamedTuple):
    """`rms_norm`'s arguments, for a norm of the sum that `combine` does in the same launch."""

    out: Tensor
    scale: Tensor
    epsilon: float
    offset: float
    staging: Staging | None


@triton.jit(do_not_specialize=["experts", "residual", "normed", "rounds"])
def _combine(
    hidden, results, counts, shares, table, width, experts, residual,
    normed, out, scale, epsilon, offset, codes, scales, rounds,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    token, count, columns = tl.program_id(0), tl.load(table), tl.arange(0, BLOCK)
    factors = load_factors(scale, columns, width * normed, offset)
    await_inputs(EARLY)
    if token < count:
        inside = columns < width
        total = tl.zeros((BLOCK,), tl.float32)
        # Unrolled, so that all the loads are in flight together.
        for place in tl.static_range(CHOSEN):
            pair = token.to(tl.int64) * CHOSEN + place
            result = tl.load(results + pair * width + columns, inside, 0.0).to(tl.float32)
            total = tl.fma(result, tl.load(shares + pair), total)
        target = hidden + token.to(tl.int64) * width + columns
        total += tl.load(target, inside & (residual != 0), 0.0).to(tl.float32)
        values = tl.where(inside, total, 0.0).to(hidden.dtype.element_ty)
        tl.store(target, values, inside)
        if normed != 0:
            store_normalised(
                values, factors, token, columns, width, epsilon, out, codes, scales, rounds
            )
    if token == 0:
        for first in range(0, experts, BLOCK):
            tl.store(counts + first + columns, 0, first + columns < experts)


def _combine_in_torch(
    hidden: Tensor,
    results: Tensor,
    routes: Routes,
    table: Tensor,
    residual: bool = True,
    norm: NextNorm | None = None,
) -> None:
    count = table.numpy()[0]
    if not residual:
        hidden[:count] = 0
    hidden[:count].add_((results[:count] * routes.shares[:count, :, None]).sum(1))
    routes.counts.zero_()
    if norm:
        norm.out[:count] = normalised(hidden[:count], norm.scale, norm.epsilon, norm.offset)


@operation(_combine_in_torch)
def combine(
    hidden: Tensor,
    results: Tensor,
    routes: Routes,
    table: Tensor,
    residual: bool = True,
    norm: NextNorm | None = None,
) -> None:
    """hidden += its results [tokens, chosen, width] by their shares, summed best first in
    float32; without `residual`, hidden = that sum. Also empties the experts' lists, which saves
    the next `route` a launch."""
    tokens, chosen, width = results.shape
    *arguments, staging = norm or NextNorm(hidden, hidden, 0.0, 0.0, None)
    launch(
        _combine, (tokens,), hidden, results, routes.counts, routes.shares, table, width,
        len(routes.counts), int(residual), int(norm is not None), *arguments,
        *rounding(staging, table), CHOSEN=chosen, **row_configuration(width),
    )  # fmt: skip
