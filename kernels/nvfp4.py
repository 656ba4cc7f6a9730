"""NVFP4: 4-bit floats (e2m1), of which each 16 share an FP8 scale, and a tensor one more scale.

A code times its group's scale is exact in either 16-bit float. So the tensor's scale waits for
the float32 sum, and no weight is ever rounded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import mxfp4

GROUP = tl.constexpr(16)
# `decode` gives weights that are smaller by this, so that each takes a single product.
SHORTFALL = tl.constexpr(128.0)


def pack_scales(scales: Tensor) -> Tensor:
    """From FP8 [..., height, groups], none negative, to bytes [..., runs, height, 8]: a run's even
    groups, then its odd ones.

    A byte is a float16's exponent and three bits of its fraction. That leaves no subnormals, so
    shifts decode it. In bfloat16 a zero decodes to a little more, so its codes must be zero too.
    """
    fields = ((scales.half() * SHORTFALL.value).view(torch.int16) >> 7).to(torch.uint8)
    padded = torch.nn.functional.pad(fields, (0, -scales.shape[-1] % 8))
    return padded.unflatten(-1, (-1, 4, 2)).mT.flatten(-2).transpose(-2, -3)


def as_floats(codes: Tensor, scales: Tensor, tensor_scales: Tensor) -> Tensor:
    """codes: int16 [..., height, groups * GROUP]. The others are as a `Matrix` has them."""
    fields = scales.transpose(-2, -3).unflatten(-1, (2, 4)).mT.flatten(-3)
    factors = (fields.short() << 7).view(torch.float16).float() / SHORTFALL.value
    times, over = tensor_scales[..., None].chunk(2, -2)
    factors = factors.unflatten(-2, (tensor_scales.shape[-2], -1)) * times / over
    groups = mxfp4.code_values(codes).unflatten(-1, (-1, GROUP.value))
    return groups.mul_(factors.flatten(-3, -2)[..., None]).flatten(-2)


@triton.jit
def load_scales(scales, at, wanted, SWAPPED: tl.constexpr):
    """An int32 for each word of a run of the lines `at`, whose byte p is its nibble p's scale."""
    words, halves = scales.to(tl.pointer_type(tl.int32)), tl.arange(0, 2)
    # Spread by views, since with a `where` Triton would decode through shared memory.
    lines: tl.constexpr = at.shape[0]
    if SWAPPED:
        both = tl.load(words + 2 * at[:, None] + halves[None, :], wanted, 0)
        return both[:, :, None].broadcast_to(lines, 2, GROUP).reshape(lines, 2 * GROUP)
    else:
        both = tl.load(words + 2 * at[None, :] + halves[:, None], wanted, 0)
        return both[:, None, :].broadcast_to(2, GROUP, lines).reshape(2 * GROUP, lines)


@triton.jit
def _scale_bits(scales, PART: tl.constexpr, BRAIN: tl.constexpr):
    """Byte PART of each int32, as the bits of a 16-bit float."""
    UP: tl.constexpr = 4 if BRAIN else 7
    shift: tl.constexpr = "shr" if PART % 2 else "shl"
    # Two bytes at once, so that two parts share the work.
    pair = tl.inline_asm_elementwise(
        f"{{ .reg .b32 a; {shift}.b32 a, $1, {8 - UP if PART % 2 else UP}; "
        f"lop3.b32 $0, a, {0xFF00FF << UP}, {0x70007000 * BRAIN}, 0xEA; }}",
        "=r,r", [scales], tl.int32, is_pure=True, pack=1,
    )  # fmt: skip
    return (pair >> (PART // 2 * 16)).to(tl.int16)


@triton.jit
def decode(words, scales, PART: tl.constexpr, dtype: tl.constexpr):
    """Nibble PART of each int16 word, times its scale from `load_scales`, over SHORTFALL."""
    BRAIN: tl.constexpr = dtype == tl.bfloat16
    half: tl.constexpr = tl.bfloat16 if BRAIN else tl.float16
    if BRAIN:
        # One product copies a code to two places, of which a mask keeps the sign and the size.
        LOW: tl.constexpr = 4 * (PART % 2)
        bits = tl.inline_asm_elementwise(
            f"{{ .reg .b32 a; shr.b32 a, $1, {8 * (PART // 2)}; and.b32 a, a, {0xF000F << LOW}; "
            f"mul.lo.s32 a, a, {0x1040 >> LOW}; and.b32 $0, a, 0x81C081C0; }}",
            "=r,r", [words], tl.int16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        bits = mxfp4.code_bits(words, PART, BRAIN)
    scale = _scale_bits(scales, PART, BRAIN)
    return (bits.to(half, bitcast=True) * scale.to(half, bitcast=True)).to(dtype)


@triton.jit
def tensor_scale(tensor_scales, at):
    """What a sum of `decode`'s weights is multiplied by."""
    times, over = tl.load(tensor_scales + 2 * at), tl.load(tensor_scales + 2 * at + 1)
    return tl.div_rn(times * SHORTFALL, over)
