"""The matmul of every expert in one launch, each over the pairs that were routed to it.

The host never learns the counts. Each program works out from them which tiles exist, and takes
every n-th.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import Activation, activate, activate_in_torch
from .cards import SHARED_MEMORY, card
from .launch import await_inputs, launch, operation
from .matrix import Matrix, as_rows, tile_product
from .operands import Staging, operands
from .routing import Routes, expert_block
from .tiles import Problem, Tile, choose_tile

# Enough to fill a large card. One program for each possible tile would leave thousands with
# nothing to do when a single token decodes, and each takes a turn on a multiprocessor.
_PROGRAMS = 512


class Gate(NamedTuple):
    """The experts' activation(g) * (u + shift), after g is capped at `limit` and u at +-`limit`.
    The defaults make it silu(g) * u."""

    slope: float = 1.0
    limit: float = math.inf
    shift: float = 0.0
    bend: float = 0.0


@triton.jit(do_not_specialize=["group_bits", "scale_rows", "experts", "room", "chosen", "biased"])
def _expert_linear(
    out, x, x_scales, values, scales, height, depth, group_bits, scale_rows,
    bias, counts, pairs, width, experts, room, chosen, biased, slope, limit, shift, bend,
    FORMAT: tl.constexpr, GATED: tl.constexpr, SWAPPED: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, EXPERTS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    ids = tl.arange(0, EXPERTS)
    column_tiles = tl.cdiv(width, COLUMNS)
    ends = tl.cumsum(tl.cdiv(tl.load(counts + ids, ids < experts, 0), ROWS))
    for tile in range(tl.program_id(0), tl.max(ends) * column_tiles, tl.num_programs(0)):
        # The last expert whose rows end before this tile, and where they end, in one reduction.
        before = tl.max(tl.where(ends <= tile // column_tiles, ends * EXPERTS + ids, -1))
        expert = tl.where(before < 0, 0, before % EXPERTS + 1)
        own = tile - tl.maximum(before, 0) // EXPERTS * column_tiles
        count = tl.load(counts + expert)
        # Rows change fastest, so that neighbouring programs find the same weights in L2.
        row_tiles = tl.cdiv(count, ROWS)
        turns = own % row_tiles * ROWS + tl.arange(0, ROWS)
        columns = own // row_tiles * COLUMNS + tl.arange(0, COLUMNS)
        live = turns < count
        pair = tl.load(pairs + expert * room + turns, live, 0)
        total, up = tile_product(
            x, x_scales, values, scales, height, depth, group_bits, scale_rows,
            pair // chosen if GATED else pair, live, expert, columns,
            FORMAT, GATED, SWAPPED, DEPTH, STAGES,
        )  # fmt: skip

        columns = as_rows(columns, not SWAPPED)
        biases, with_bias = bias + expert * height + columns, (columns < width) & (biased != 0)
        total += tl.load(biases, with_bias, 0.0).to(tl.float32)
        if GATED:
            up += tl.load(biases + width, with_bias, 0.0).to(tl.float32)
            total = tl.minimum(total, limit, tl.PropagateNan.ALL)
            up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
            total = activate(total, slope, bend) * (up + shift)
        target = out + as_rows(pair, SWAPPED).to(tl.int64) * width + columns
        tl.store(target, total, as_rows(live, SWAPPED) & (columns < width))


def _twin(
    out: Tensor,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    routes: Routes,
    table: Tensor,
    gate: Gate | None = None,
    staging: Staging | None = None,
) -> None:
    for expert in routes.counts.numpy().nonzero()[0].tolist():
        pairs = routes.pairs[expert, : routes.counts[expert]].long()
        product = torch.nn.functional.linear(
            x[pairs // out.shape[1]] if gate else x.flatten(0, 1)[pairs],
            weight.expert(int(expert)).dequantised(x.dtype),
            None if bias is None else bias[expert],
        )
        if gate:
            opening, up = product.float().chunk(2, dim=1)
            opening, up = opening.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
            opening = activate_in_torch(opening, Activation(gate.slope, gate.bend))
            product = (opening * (up + gate.shift)).to(x.dtype)
        out.flatten(0, 1)[pairs] = product


def _tile(out: Tensor, experts: int, gated: bool, form: str) -> Tile:
    tokens, chosen, width = out.shape
    # Loads are uneven, and an expert that overflows its tile has its weights read again.
    rows = min(tokens, triton.cdiv(2 * tokens * chosen, experts))
    # The smallest launch may hold one token; the others are at least half full.
    busy = chosen if tokens <= 16 else min(experts, tokens * chosen // 4)
    memory = card().shared_memory
    if rows <= 64 and form == "plain":
        # Experts are shallow: where two tiles fit a multiprocessor, each hides the other's start.
        memory = min(memory, max(SHARED_MEMORY.values()) // 2)
    return choose_tile(Problem(card(), form, gated, rows, busy * width, memory), out.itemsize)


@operation(_twin)
def expert_linear(
    out: Tensor,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    routes: Routes,
    table: Tensor,
    gate: Gate | None = None,
    staging: Staging | None = None,
) -> None:
    """Multiplies each token by its chosen experts' weights. out: [tokens, chosen, width]. With
    `gate`, x is [tokens, depth] and each expert's weight is gate rows, then up rows. Without, x is
    [tokens, chosen, depth]."""
    (tokens, chosen, width), (experts, room) = out.shape, routes.pairs.shape
    arguments, form = operands(x.flatten(0, -2), weight, table, staging, 1 if gate else chosen)
    tile = _tile(out, experts, gate is not None, form)
    full_tiles = tokens * chosen // tile.rows * triton.cdiv(width, tile.columns)
    launch(
        _expert_linear, (max(_PROGRAMS, full_tiles),), out, *arguments,
        out if bias is None else bias, routes.counts, routes.pairs, width, experts, room, chosen,
        int(bias is not None), *(gate or Gate()),
        FORMAT=form, GATED=gate is not None, SWAPPED=tile.swapped, ROWS=tile.rows,
        COLUMNS=tile.columns, DEPTH=tile.depth, STAGES=tile.stages, EXPERTS=expert_block(experts),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
