"""A weight matrix in any format, and one tile of its product with some rows of inputs.

Every tile adds along K in ascending order, so a row's bits depend on neither the tile nor the
other rows.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import fp8, mxfp4, nvfp4

Kind = Literal["plain", "fp8", "int4", "mxfp4", "nvfp4"]

# Quantised weights are multiplied this many columns at a time, whatever the tile.
RUN = tl.constexpr(128)
QUARTER = tl.constexpr(32)


@dataclass(frozen=True)
class Matrix:
    """Weights of shape [..., out_features, in_features], which kernels call height and depth.
    Leading dimensions count experts.

    plain  values [..., height, depth]
    fp8    values uint8 [..., height, depth]; scales float32 [..., groups, height / n], each for
           n rows
    int4   values int16 [..., height, runs * QUARTER], from `pack_int4`; scales in the model's
           dtype [..., groups, height, 2], a scale and a zero
    mxfp4  values as for int4; scales uint8 [..., runs, height, 4], an exponent for each QUARTER
    nvfp4  values as for int4; scales uint8 [..., runs, height, 8], from `nvfp4.pack_scales`;
           tensor_scales float32 [..., height / n, 2], a multiplier and a divisor for each n rows
    """

    values: Tensor
    kind: Kind = "plain"
    scales: Tensor | None = None
    # How many consecutive columns share a scale. For fp8 and int4 it is all, or a power of two
    # from RUN (fp8) or QUARTER (int4) up.
    group: int = 0
    # int32 [depth]: the input that each stored column multiplies, if they were reordered.
    order: Tensor | None = None
    # The zero columns that fill the last run of an MXFP4 or NVFP4 matrix.
    padding: int = 0
    tensor_scales: Tensor | None = None

    @property
    def out_features(self) -> int:
        return self.values.shape[-2]

    @property
    def in_features(self) -> int:
        if self.kind == "int4" and self.scales is not None:
            return self.scales.shape[-3] * self.group
        if self.kind in ("mxfp4", "nvfp4"):
            return 4 * self.values.shape[-1] - self.padding
        return self.values.shape[-1]

    @property
    def form(self) -> str:
        """`tile_product`'s FORMAT for it, unless it is in FP8 and its inputs are not."""
        is_fine = self.kind == "int4" and self.group < min(RUN.value, self.in_features)
        return "int4_fine" if is_fine else self.kind

    @property
    def tensors(self) -> list[Tensor]:
        parts = self.values, self.scales, self.order, self.tensor_scales
        return [part for part in parts if part is not None]

    def expert(self, index: int) -> "Matrix":
        scales = None if self.scales is None else self.scales[index]
        whole = None if self.tensor_scales is None else self.tensor_scales[index]
        return replace(self, values=self.values[index], scales=scales, tensor_scales=whole)

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        """The plain weights that it stands for."""
        if self.scales is None:
            return self.values.to(dtype)
        if self.kind == "fp8":
            scales = self.scales.mT.repeat_interleave(
                self.out_features // self.scales.shape[-1], -2
            )
            weights = fp8.as_floats(self.values)
            weights *= scales.repeat_interleave(self.group, -1)[..., : self.in_features]
        elif self.kind == "mxfp4":
            exponents = self.scales.transpose(-2, -3).flatten(-2)
            weights = mxfp4.as_floats(unpack_int4(self.values), exponents)[..., : self.in_features]
        elif self.tensor_scales is not None:
            weights = nvfp4.as_floats(unpack_int4(self.values), self.scales, self.tensor_scales)
            weights = weights[..., : self.in_features]
        else:
            codes = unpack_int4(self.values)[..., : self.in_features].unflatten(
                -1, (-1, self.group)
            )
            scales, zeros = self.scales.transpose(-2, -3).chunk(2, -1)
            weights = ((codes - zeros) * scales).flatten(-2)
        if self.order is not None:
            weights = weights[..., self.order.argsort()]
        return weights.to(dtype)


def pack_int4(codes: Tensor) -> Tensor:
    """Word j of a run holds its columns j, j + 32, j + 64 and j + 96, lowest bits first. So the
    words already lie as a 16-bit operand does, and unpack with no exchange between threads."""
    padded = torch.nn.functional.pad(codes.to(torch.int16), (0, -codes.shape[-1] % RUN.value))
    first, second, third, fourth = padded.unflatten(-1, (-1, 4, QUARTER.value)).unbind(-2)
    return (first | second << 4 | third << 8 | fourth << 12).flatten(-2)


def unpack_int4(words: Tensor) -> Tensor:
    runs = words.unflatten(-1, (-1, QUARTER.value))
    return torch.stack([runs >> shift & 15 for shift in (0, 4, 8, 12)], -2).flatten(-3)


@triton.jit
def as_rows(vector, SWAPPED: tl.constexpr):
    if SWAPPED:
        return vector[None, :]
    else:
        return vector[:, None]


@triton.jit
def _dot(total, inputs, weights, SWAPPED: tl.constexpr):
    if SWAPPED:
        return tl.dot(weights, inputs, total, input_precision="ieee")
    else:
        return tl.dot(inputs, weights, total, input_precision="ieee")


@triton.jit
def _load_inputs(sources, live, start, depth, SWAPPED: tl.constexpr, STEP: tl.constexpr):
    steps = start + as_rows(tl.arange(0, STEP), not SWAPPED)
    return tl.load(sources + steps, live & (steps < depth), 0.0)


@triton.jit
def _load_weights(values, lines, start, length, SWAPPED: tl.constexpr, STEP: tl.constexpr):
    steps = start + as_rows(tl.arange(0, STEP), SWAPPED)
    return tl.load(values + as_rows(lines, not SWAPPED) * length + steps, steps < length, 0.0)


@triton.jit
def _scale_and_zero(scales, at, wanted, dtype: tl.constexpr):
    if dtype == tl.float32:
        return tl.load(scales + 2 * at, wanted, 0.0), tl.load(scales + 2 * at + 1, wanted, 0.0)
    else:
        # As one word, since a narrower load would not be pipelined.
        both = tl.load(scales.to(tl.pointer_type(tl.int32)) + at, wanted, 0)
        scale, zero = both.to(tl.int16), (both >> 16).to(tl.int16)
        return scale.to(dtype, bitcast=True), zero.to(dtype, bitcast=True)


@triton.jit
def _int4_weights(words, scale, zero, SHIFT: tl.constexpr):
    """(code - zero) * scale, with one rounding."""
    if scale.dtype != tl.float32:
        # A code in the last bits of this float is added to it: no conversion, and two at a time.
        base = tl.full((), 128.0 if scale.dtype == tl.bfloat16 else 1024.0, scale.dtype)
        bases: tl.constexpr = 0x43004300 if scale.dtype == tl.bfloat16 else 0x64006400
        raised = tl.inline_asm_elementwise(
            f"{{ .reg .b32 t; shr.b32 t, $1, {SHIFT}; lop3.b32 $0, t, 0xF000F, {bases}, 0xEA; }}",
            "=r,r", [words], scale.dtype, is_pure=True, pack=2,
        )  # fmt: skip
        return (raised - (zero + base)) * scale
    else:
        return (((words >> SHIFT) & 15).to(scale.dtype) - zero) * scale


@triton.jit
def _add_int4_run(
    total, inputs, values, scales, lines, columns, start, height, depth, group_bits,
    FINE: tl.constexpr, SWAPPED: tl.constexpr,
):  # fmt: skip
    words = _load_weights(
        values, lines, start // 4, tl.cdiv(depth, RUN) * QUARTER, SWAPPED, QUARTER
    )
    for part in tl.static_range(4):
        if FINE or part == 0:
            first = start + part * QUARTER
            at = (first >> group_bits) * height + columns
            scale, zero = _scale_and_zero(scales, at, first < depth, inputs[0].dtype)
            scale, zero = as_rows(scale, not SWAPPED), as_rows(zero, not SWAPPED)
        total = _dot(total, inputs[part], _int4_weights(words, scale, zero, 4 * part), SWAPPED)
    return total


@triton.jit
def _add_fp4_run(
    total, inputs, values, scales, expert, lines, columns, start, height, depth,
    FORMAT: tl.constexpr, SWAPPED: tl.constexpr,
):  # fmt: skip
    runs = tl.cdiv(depth, RUN)
    words = _load_weights(values, lines, start // 4, runs * QUARTER, SWAPPED, QUARTER)
    at = (expert * runs + start // RUN) * height + columns
    if FORMAT == "mxfp4":
        own = tl.load(scales.to(tl.pointer_type(tl.int32)) + at, start < depth, 0)
    else:
        own = nvfp4.load_scales(scales, at, start < depth, SWAPPED)
    for part in tl.static_range(4):
        if FORMAT == "mxfp4":
            weights = mxfp4.decode(words, as_rows(own, not SWAPPED), part, inputs[0].dtype)
        else:
            weights = nvfp4.decode(words, own, part, inputs[0].dtype)
        total = _dot(total, inputs[part], weights, SWAPPED)
    return total


@triton.jit
def _add_run(
    total, inputs, values, scales, expert, columns, start, height, depth, group_bits, scale_rows,
    FORMAT: tl.constexpr, SWAPPED: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    lines = tl.cast(expert, tl.int64) * height + columns
    first_group = tl.cast(expert, tl.int64) * (((depth - 1) >> group_bits) + 1)
    if FORMAT == "plain":
        weights = _load_weights(values, lines, start, depth, SWAPPED, STEP)
        total = _dot(total, inputs, weights, SWAPPED)
    elif FORMAT == "fp8" or FORMAT == "fp8_weights":
        weights = _load_weights(values, lines, start, depth, SWAPPED, STEP)
        if FORMAT == "fp8_weights":
            weights = fp8.decode(weights, inputs.dtype)
        scales += (first_group + (start >> group_bits)) * (height // scale_rows)
        scale = as_rows(tl.load(scales + columns // scale_rows, start < depth, 0.0), not SWAPPED)
        # FP8 tensor cores keep few bits of a sum, so each run starts from zero.
        total = tl.fma(_dot(tl.zeros_like(total), inputs, weights, SWAPPED), scale, total)
    elif FORMAT == "mxfp4" or FORMAT == "nvfp4":
        total = _add_fp4_run(
            total, inputs, values, scales, expert, lines, columns, start, height, depth,
            FORMAT, SWAPPED,
        )  # fmt: skip
    else:
        total = _add_int4_run(
            total, inputs, values, scales + first_group * height * 2, lines, columns, start,
            height, depth, group_bits, FORMAT == "int4_fine", SWAPPED,
        )  # fmt: skip
    return total


@triton.jit
def tile_product(
    x, x_scales, values, scales, height, depth, group_bits, scale_rows, rows, live, expert, columns,
    FORMAT: tl.constexpr, GATED: tl.constexpr, SWAPPED: tl.constexpr, DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """x[rows] @ matrix[expert, columns].T in float32, transposed if SWAPPED, and if GATED the same
    for the matrix's second half. The first eight arguments and FORMAT come from `operands`.
    `rows`, `live` and `columns` are vectors; columns past the edge give values to be ignored."""
    STEP: tl.constexpr = DEPTH if FORMAT == "plain" else RUN
    if FORMAT == "nvfp4" and not GATED:
        # Given a path around the loop, ptxas serialises the products of a quantised head.
        tl.assume(depth > 0)
    width = height // 2 if GATED else height
    columns = tl.minimum(columns, width - 1)
    sources, wanted = x + as_rows(rows, SWAPPED).to(tl.int64) * depth, as_rows(live, SWAPPED)
    total = tl.zeros((as_rows(rows, SWAPPED) + as_rows(columns, not SWAPPED)).shape, tl.float32)
    up = tl.zeros_like(total)
    # With its stages named, a loop fetches scales ahead too, and not only a dot's operands.
    for done in tl.range(0, depth, DEPTH, num_stages=STAGES):
        for run in tl.static_range(DEPTH // STEP):
            start = done + run * STEP
            if FORMAT == "int4" or FORMAT == "int4_fine" or FORMAT == "mxfp4" or FORMAT == "nvfp4":
                inputs = (
                    _load_inputs(sources, wanted, start, depth, SWAPPED, QUARTER),
                    _load_inputs(sources, wanted, start + QUARTER, depth, SWAPPED, QUARTER),
                    _load_inputs(sources, wanted, start + 2 * QUARTER, depth, SWAPPED, QUARTER),
                    _load_inputs(sources, wanted, start + 3 * QUARTER, depth, SWAPPED, QUARTER),
                )
            else:
                inputs = _load_inputs(sources, wanted, start, depth, SWAPPED, STEP)
            total = _add_run(
                total, inputs, values, scales, expert, columns, start,
                height, depth, group_bits, scale_rows, FORMAT, SWAPPED, STEP,
            )  # fmt: skip
            if GATED:
                up = _add_run(
                    up, inputs, values, scales, expert, columns + width, start,
                    height, depth, group_bits, scale_rows, FORMAT, SWAPPED, STEP,
                )  # fmt: skip
    if FORMAT == "fp8":
        scale = as_rows(tl.load(x_scales + rows, live, 0.0), SWAPPED)
        total, up = total * scale, up * scale
    elif FORMAT == "nvfp4":
        line = as_rows(expert * height + columns, not SWAPPED)
        total *= nvfp4.tensor_scale(x_scales, line // scale_rows)
        if GATED:
            up *= nvfp4.tensor_scale(x_scales, (line + width) // scale_rows)
    return total, up
