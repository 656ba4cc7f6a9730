"""Brings a matmul's inputs into the form that its matrix needs: rounded to FP8, or reordered."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import fp8
from .cards import card
from .launch import await_inputs, launch
from .matrix import Matrix

_BLOCK = tl.constexpr(4096)


class Staging(NamedTuple):
    """Scratch memory for one matmul's inputs."""

    values: Tensor  # uint8 [at least the inputs' bytes]
    scales: Tensor  # float32 [rows]
    # The norm that wrote the inputs has already rounded them into it.
    is_filled: bool = False


@triton.jit(do_not_specialize=["rows_each"])
def _round_inputs(codes, scales, x, table, depth, rows_each, EARLY: tl.constexpr):
    await_inputs(EARLY)
    row = tl.program_id(0)
    if row < tl.load(table) * rows_each:
        first = row.to(tl.int64) * depth
        peaks = tl.zeros((_BLOCK,), tl.float32)
        for done in range(0, depth, _BLOCK):
            at = done + tl.arange(0, _BLOCK)
            peaks = tl.maximum(peaks, tl.abs(tl.load(x + first + at, at < depth, 0.0)))
        scale = fp8.scale_for(tl.max(peaks))
        at = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
        values = tl.load(x + first + at, at < depth, 0.0).to(tl.float32)
        tl.store(codes + first + at, fp8.encode(values, scale), at < depth)
        tl.store(scales + row, scale, tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["rows_each"])
def _reorder_inputs(out, order, x, table, depth, rows_each, EARLY: tl.constexpr):
    await_inputs(EARLY)
    row = tl.program_id(0)
    if row < tl.load(table) * rows_each:
        first = row.to(tl.int64) * depth
        at = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
        values = tl.load(x + first + tl.load(order + at, at < depth, 0), at < depth)
        tl.store(out + first + at, values, at < depth)


def multiplies_in_fp8(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and card().capability >= 89


def filled_by_norm(staging: Staging | None, x: Tensor, matrix: Matrix) -> Staging | None:
    """The staging, if the norm that writes x can save its matmul the launch that rounds it."""
    if staging is None or x.is_cpu or matrix.kind != "fp8" or not multiplies_in_fp8(x.dtype):
        return None
    return staging._replace(is_filled=True)


def operands(
    x: Tensor, matrix: Matrix, table: Tensor, staging: Staging | None, rows_each: int = 1
) -> tuple[tuple[Any, ...], str]:
    """The first arguments of `tile_product`, and its FORMAT. Call it inside an operation: it may
    launch a kernel. x has `rows_each` live rows for each token that the table counts. A kernel
    should not specialise on `group_bits` and `scale_rows`. With no staging, x is not rounded."""
    (rows, depth), values, scales = x.shape, matrix.values, matrix.scales
    grid = (rows, triton.cdiv(depth, _BLOCK.value))
    form, x_scales, scale_rows = matrix.form, x, 1
    if matrix.kind == "fp8" and scales is not None:
        scale_rows = matrix.out_features // scales.shape[-1]
        if staging is not None and multiplies_in_fp8(x.dtype):
            codes, x_scales = staging.values[: x.numel()], staging.scales
            if not staging.is_filled:
                launch(
                    _round_inputs, grid, codes, x_scales, x, table, depth, rows_each, num_warps=16
                )
            x, values = codes.view(torch.float8_e4m3fn), values.view(torch.float8_e4m3fn)
        else:
            form = "fp8_weights"
    elif matrix.tensor_scales is not None:
        # They apply to the finished sums, as the inputs' scales would.
        x_scales = matrix.tensor_scales
        scale_rows = matrix.out_features // x_scales.shape[-2]
    if matrix.order is not None:
        assert staging is not None
        out = staging.values[: x.nbytes].view(x.dtype)
        launch(_reorder_inputs, grid, out, matrix.order, x, table, depth, rows_each, num_warps=16)
        x = out
    scales = values if scales is None else scales
    group_bits = (matrix.group - 1).bit_length()
    return (x, x_scales, values, scales, matrix.out_features, depth, group_bits, scale_rows), form
