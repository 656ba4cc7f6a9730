"""x @ weight.T, with LoRA, the bias, the gated activation and the residual sum in its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import SILU, Activation, activate, activate_in_torch
from .cards import card
from .launch import await_inputs, launch, operation
from .lora import Lora, expand, expand_arguments, expand_in_torch
from .matrix import Matrix, as_rows, tile_product
from .operands import Staging, operands
from .prefetch import MOST_ROWS, prefetch_sizes, prefetch_weights
from .tiles import Problem, choose_tile

# Neighbouring programs walk this many row tiles together, and find their operands in L2.
BAND = tl.constexpr(8)
_OF_LORA = ["blocks", "segments", "second", "third"]


@triton.jit(
    do_not_specialize=["group_bits", "scale_rows", "biased", "residual", "line", "ahead", *_OF_LORA]
)
def _linear(
    out, x, x_scales, values, scales, height, depth, group_bits, scale_rows,
    bias, table, width, biased, residual, slope, bend, gain, line, ahead,
    shrunk, lora_b, lora_table, slot_stride, block_stride, blocks, segments, second, third,
    FORMAT: tl.constexpr, GATED: tl.constexpr, SWAPPED: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    count = tl.load(table)
    program = tl.program_id(0)
    row_tiles, column_tiles = tl.cdiv(count, ROWS), tl.cdiv(width, COLUMNS)
    if program < row_tiles * column_tiles:
        band_start = program // (BAND * column_tiles) * BAND
        band_size = tl.minimum(row_tiles - band_start, BAND)
        in_band = program % (BAND * column_tiles)
        rows = (band_start + in_band % band_size) * ROWS + tl.arange(0, ROWS)
        first = in_band // band_size * COLUMNS
        columns = first + tl.arange(0, COLUMNS)
        if EARLY and ROWS <= MOST_ROWS:  # noqa: SIM102
            if (ahead > 0) & (in_band % band_size == 0):
                prefetch_weights(values, first, width, line, ahead, COLUMNS, GATED)
        await_inputs(EARLY)
        if shrunk is not None:
            # Or ptxas serialises the products of some 4-bit tiles, for a loop of no turns.
            tl.assume(depth > 0)
        total, up = tile_product(
            x, x_scales, values, scales, height, depth, group_bits, scale_rows,
            rows, rows < count, 0, columns, FORMAT, GATED, SWAPPED, DEPTH, STAGES,
        )  # fmt: skip
        # None is a constant, so a step without adapters has a kernel without this.
        if shrunk is not None:
            total = expand(
                total, rows, first, width, height, shrunk, lora_b, lora_table,
                slot_stride, block_stride, blocks, segments, second, third, COLUMNS, SWAPPED,
            )  # fmt: skip
            if GATED:
                up = expand(
                    up, rows, width + first, height, height, shrunk, lora_b, lora_table,
                    slot_stride, block_stride, blocks, segments, second, third, COLUMNS, SWAPPED,
                )  # fmt: skip

        rows, columns = as_rows(rows, SWAPPED), as_rows(columns, not SWAPPED)
        with_bias = (columns < width) & (biased != 0)
        total += tl.load(bias + columns, with_bias, 0.0).to(tl.float32)
        target = out + rows.to(tl.int64) * width + columns
        inside = (rows < count) & (columns < width)
        if GATED:
            up += tl.load(bias + width + columns, with_bias, 0.0).to(tl.float32)
            total = activate(total, slope, bend) * up
        else:
            total *= gain
            # Float32 logits are never a sum, and room for one would spill their registers.
            if out.dtype == bias.dtype and residual != 0:
                total += tl.load(target, inside).to(tl.float32)
        tl.store(target, total, inside)
    else:
        await_inputs(EARLY)


def _cpu_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product in oneDNN, since torch's choice, MKL, takes up to twice as long on AMD
    processors. oneDNN costs more a call, so small products stay where they are."""
    if (
        x.dtype == torch.float32
        and weight.numel() >= 2**17
        and torch.backends.mkldnn.is_available()
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def _twin(
    out: Tensor,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    table: Tensor,
    gated: bool = False,
    residual: bool = False,
    staging: Staging | None = None,
    activation: Activation = SILU,
    gain: float = 1.0,
    lora: Lora | None = None,
) -> None:
    count = table.numpy()[0]
    product = _cpu_product(x[:count], weight.dequantised(x.dtype), bias)
    if lora:
        expand_in_torch(product, lora, len(x))
    if gated:
        gate, up = product.chunk(2, dim=1)
        torch.mul(activate_in_torch(gate, activation), up, out=out[:count])
    elif residual:
        out[:count].add_(product, alpha=gain)
    else:
        out[:count] = product if gain == 1 else product * gain


@operation(_twin)
def linear(
    out: Tensor,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    table: Tensor,
    gated: bool = False,
    residual: bool = False,
    staging: Staging | None = None,
    activation: Activation = SILU,
    gain: float = 1.0,
    lora: Lora | None = None,
) -> None:
    """out = (x @ weight.T + bias) * gain, for the table's tokens. `residual`: out +=. `gated`: the
    weight is gate rows, then up rows, and out = activation(gate) * up, with no gain.

    With `lora`, `shrink` must have run on x.
    """
    rows, width = out.shape
    assert not residual or out.dtype == x.dtype
    arguments, form = operands(x, weight, table, staging)
    tile = choose_tile(Problem(card(), form, gated, rows, width, card().shared_memory), x.itemsize)
    launch(
        _linear, (triton.cdiv(rows, tile.rows) * triton.cdiv(width, tile.columns),),
        out, *arguments, x if bias is None else bias, table, width,
        int(bias is not None), int(residual), *activation, gain,
        *prefetch_sizes(weight, form, rows, tile, gated), *expand_arguments(lora, rows),
        FORMAT=form,
        GATED=gated, SWAPPED=tile.swapped, ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth,
        STAGES=tile.stages, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
