"""MXFP4: 4-bit floats (e2m1), of which each 32 share a power of two, kept as its exponent byte."""

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = 32


def code_values(codes: Tensor) -> Tensor:
    """The float32 values of int16 codes."""
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2.0**14


def as_floats(codes: Tensor, exponents: Tensor) -> Tensor:
    """codes: int16 [..., groups * GROUP]; exponents: uint8 [..., groups]."""
    scales = (exponents.int() << 23).view(torch.float32)
    return code_values(codes).unflatten(-1, (-1, GROUP)).mul_(scales[..., None]).flatten(-2)


@triton.jit
def code_bits(words, PART: tl.constexpr, BRAIN: tl.constexpr):
    """Nibble PART of each int16 word, with its fields moved into bfloat16's or else float16's."""
    DOWN: tl.constexpr = 6 if BRAIN else 3
    mask: tl.constexpr = 0x70007000 >> DOWN
    return tl.inline_asm_elementwise(
        f"{{ .reg .b32 a, b; shl.b32 a, $1, {12 - 4 * PART}; shr.b32 b, a, {DOWN}; "
        f"and.b32 b, b, {mask}; lop3.b32 $0, a, 0x80008000, b, 0xEA; }}",
        "=r,r", [words], tl.int16, is_pure=True, pack=2,
    )  # fmt: skip


@triton.jit
def decode(words, exponents, PART: tl.constexpr, dtype: tl.constexpr):
    """Nibble PART of each int16 word, scaled by byte PART of its int32 `exponents`. A product
    corrects the exponent's bias."""
    BRAIN: tl.constexpr = dtype == tl.bfloat16
    bits = code_bits(words, PART, BRAIN)
    scale = (((exponents >> (8 * PART)) & 255) << 23).to(tl.float32, bitcast=True).to(dtype)
    if BRAIN:
        return bits.to(dtype, bitcast=True) * tl.full((), 2.0**126, dtype) * scale
    else:
        return (bits.to(tl.float16, bitcast=True) * tl.full((), 2.0**14, tl.float16)) * scale
