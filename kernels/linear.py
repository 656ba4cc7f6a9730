"""x @ weight.T, with the bias, the gated activation and the residual sum in its epilogue.

Every tile adds along K in ascending order into one accumulator, so a row's bits do not depend
on the tile or on the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prong.kernels.launch import await_inputs, capability, launch, operation, shared_memory
from prong.kernels.tiles import choose_tile

# Neighbouring programs walk this many row tiles together, and find their operands in L2.
BAND = tl.constexpr(8)


@triton.jit
def _as_rows(vector, SWAPPED: tl.constexpr):
    if SWAPPED:
        return vector[None, :]
    else:
        return vector[:, None]


@triton.jit
def _accumulate(total, inputs, weights, SWAPPED: tl.constexpr):
    if SWAPPED:
        return tl.dot(weights, inputs, total, input_precision="ieee")
    else:
        return tl.dot(inputs, weights, total, input_precision="ieee")


@triton.jit(do_not_specialize=["biased", "residual"])
def _linear(
    out, x, weight, bias, table, width, depth, biased, residual,
    GATED: tl.constexpr, SWAPPED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    count = tl.load(table)
    program = tl.program_id(0)
    row_tiles, column_tiles = tl.cdiv(count, ROWS), tl.cdiv(width, COLUMNS)
    if program < row_tiles * column_tiles:
        band_start = program // (BAND * column_tiles) * BAND
        band_size = tl.minimum(row_tiles - band_start, BAND)
        in_band = program % (BAND * column_tiles)
        rows = (band_start + in_band % band_size) * ROWS + tl.arange(0, ROWS)
        columns = in_band // band_size * COLUMNS + tl.arange(0, COLUMNS)
        rows = _as_rows(rows, SWAPPED)
        columns = _as_rows(columns, not SWAPPED)
        x_steps = _as_rows(tl.arange(0, DEPTH), not SWAPPED)
        weight_steps = _as_rows(tl.arange(0, DEPTH), SWAPPED)

        inputs = x + rows.to(tl.int64) * depth + x_steps
        weights = weight + tl.minimum(columns, width - 1).to(tl.int64) * depth + weight_steps
        to_up = tl.cast(width, tl.int64) * depth
        total = tl.zeros((rows + columns).shape, tl.float32)
        up = tl.zeros_like(total)
        for done in range(0, depth, DEPTH):
            block = tl.load(inputs, (rows < count) & (x_steps < depth - done), 0.0)
            left = weight_steps < depth - done
            total = _accumulate(total, block, tl.load(weights, left, 0.0), SWAPPED)
            if GATED:
                up = _accumulate(up, block, tl.load(weights + to_up, left, 0.0), SWAPPED)
            inputs += DEPTH
            weights += DEPTH

        with_bias = (columns < width) & (biased != 0)
        total += tl.load(bias + columns, with_bias, 0.0).to(tl.float32)
        target = out + rows.to(tl.int64) * width + columns
        inside = (rows < count) & (columns < width)
        if GATED:
            up += tl.load(bias + width + columns, with_bias, 0.0).to(tl.float32)
            total = total * tl.sigmoid(total) * up
        elif residual != 0:
            total += tl.load(target, inside).to(tl.float32)
        tl.store(target, total, inside)


def _twin(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    gated: bool = False,
    residual: bool = False,
) -> None:
    count = table.numpy()[0]
    product = torch.nn.functional.linear(x[:count], weight, bias)
    if gated:
        gate, up = product.chunk(2, dim=1)
        torch.mul(torch.nn.functional.silu(gate), up, out=out[:count])
    elif residual:
        out[:count].add_(product)
    else:
        out[:count] = product


@operation(_twin)
def linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    gated: bool = False,
    residual: bool = False,
) -> None:
    """`gated`: the weight is gate rows, then up rows; out = silu(gate) * up. `residual`: out +=."""
    rows, width = out.shape
    tile = choose_tile(rows, width, x.itemsize, gated, capability(), shared_memory())
    launch(
        _linear, (triton.cdiv(rows, tile.rows) * triton.cdiv(width, tile.columns),),
        out, x, weight, weight if bias is None else bias, table, width, x.shape[1],
        int(bias is not None), int(residual),
        GATED=gated, SWAPPED=tile.swapped, ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
