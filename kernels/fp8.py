"""FP8 (e4m3) kept as bytes. Before sm_89 Triton has no such type, so the bits are done by hand."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

LARGEST = tl.constexpr(448.0)
# Keeps the scale of a row of zeros above zero.
LEAST_PEAK = tl.constexpr(1e-12)
# In the cache, a scale is a power of two that float16 holds, so that applying it rounds nothing.
_LEAST_CACHED_PEAK = tl.constexpr(2.0**-17)
_EXPONENT = tl.constexpr(0x7F800000)


def round_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes, and a float32 scale for each run along the last dimension."""
    values = values.float()
    scales = values.abs().amax(-1).clamp(min=LEAST_PEAK.value) / LARGEST.value
    return (values / scales[..., None]).to(torch.float8_e4m3fn).view(torch.uint8), scales


def round_for_cache(values: Tensor) -> tuple[Tensor, Tensor]:
    """As `round_rows`, with scales that are powers of two."""
    peaks = values.float().abs().amax(-1).clamp(min=_LEAST_CACHED_PEAK.value)
    scales = (peaks.view(torch.int32) & _EXPONENT.value).view(torch.float32) / 128
    return (values / scales[..., None]).to(torch.float8_e4m3fn).view(torch.uint8), scales


def cache_arguments(keys: Tensor, values: Tensor, scales: Tensor | None) -> tuple[Any, ...]:
    """Keys, values, and the scales of each or None, as a kernel takes them."""
    if scales is None:
        return keys, values, None, None
    return keys.view(torch.uint8), values.view(torch.uint8), *scales


def as_floats(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


@triton.jit
def scale_for(peak):
    return tl.div_rn(tl.maximum(peak, LEAST_PEAK), LARGEST)


@triton.jit
def cache_scale_for(peak):
    bits = tl.maximum(peak, _LEAST_CACHED_PEAK).to(tl.int32, bitcast=True)
    return (bits & _EXPONENT).to(tl.float32, bitcast=True) * (1 / 128)


@triton.jit
def encode(values, scale):
    """The bytes nearest to float32 `values / scale`, ties to even."""
    size = tl.abs(tl.div_rn(values, scale))
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Beside 2**14, a float32's last bit is worth 2**-9, the step between subnormals.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(size < 0.015625, subnormal, tl.where(size < 464.0, normal, 0x7F))
    return (code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def decode(codes, dtype: tl.constexpr):
    """Exact: the fields move into a 16-bit float's, and a product corrects the exponent's bias."""
    BRAIN: tl.constexpr = dtype == tl.bfloat16
    # Four at a time. Each byte is widened with its sign, which the mask keeps in one place.
    shift: tl.constexpr = 4 if BRAIN else 7
    mask: tl.constexpr = 0x87F087F0 if BRAIN else 0xBF80BF80
    bits = tl.inline_asm_elementwise(
        f"{{ .reg .b32 a, b; prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xB3A2; "
        f"shl.b32 a, a, {shift}; shl.b32 b, b, {shift}; "
        f"and.b32 $0, a, {mask}; and.b32 $1, b, {mask}; }}",
        "=r,=r,r", [codes], tl.int16, is_pure=True, pack=4,
    )  # fmt: skip
    if BRAIN:
        return bits.to(dtype, bitcast=True) * tl.full((), 2.0**120, dtype)
    else:
        return (bits.to(tl.float16, bitcast=True) * 256.0).to(dtype)
