"""Per-head norm and rotary embedding of queries (in place) and keys, and the cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prong.kernels import fp8
from prong.kernels.launch import await_inputs, launch, operation
from prong.kernels.norm import normalised
from prong.kernels.tables import TOKEN, main_records, offsets, token_record

POSITION, SLOT = offsets(TOKEN, "position", "slot")
_HEADS_A_PROGRAM = 8


@triton.jit(do_not_specialize=["heads", "kv_heads", "normed"])
def _rotate_and_cache(
    qkv, keys, values, angles, query_scale, key_scale, table, heads, kv_heads, normed, epsilon,
    key_scales, value_scales,
    HALF: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token = tl.program_id(0)
    if token < tl.load(table):
        record = token_record(table, token)
        head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
        column = tl.arange(0, BLOCK)[None, :]
        in_half = column < HALF
        inside = in_half & (head < heads + 2 * kv_heads)
        is_query, is_value = head < heads, head >= heads + kv_heads
        source = qkv + (token.to(tl.int64) * (heads + 2 * kv_heads) + head) * (2 * HALF) + column
        raw_low, raw_high = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
        low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)

        if normed != 0:
            factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
            low *= factor * _scales(query_scale, key_scale, column, in_half, is_query)
            high *= factor * _scales(query_scale, key_scale, column + HALF, in_half, is_query)

        angle = angles + tl.load(record + POSITION).to(tl.int64) * (2 * HALF) + column
        cos, sin = tl.load(angle, in_half), tl.load(angle + HALF, in_half)
        low, high = low * cos - high * sin, high * cos + low * sin

        entry = tl.load(record + SLOT).to(tl.int64) * kv_heads + head - heads
        cached = entry * (2 * HALF)
        key, value = keys + cached + column, values + cached - kv_heads * (2 * HALF) + column
        is_key = inside & ~is_query & ~is_value
        tl.store(source, low, inside & is_query)
        tl.store(source + HALF, high, inside & is_query)
        if key_scales is not None:
            low = tl.where(is_value, raw_low, low.to(raw_low.dtype)).to(tl.float32)
            high = tl.where(is_value, raw_high, high.to(raw_low.dtype)).to(tl.float32)
            peak = tl.max(tl.where(inside, tl.maximum(tl.abs(low), tl.abs(high)), 0.0), 1)
            scale = fp8.cache_scale_for(peak)[:, None]
            tl.store(key_scales + entry, scale, ~is_query & ~is_value)
            tl.store(
                value_scales + entry - kv_heads, scale, is_value & (head < heads + 2 * kv_heads)
            )
            low, high = fp8.encode(low, scale), fp8.encode(high, scale)
            raw_low, raw_high = low, high
        tl.store(key, low, is_key)
        tl.store(key + HALF, high, is_key)
        tl.store(value, raw_low, inside & is_value)
        tl.store(value + HALF, raw_high, inside & is_value)


@triton.jit
def _scales(query_scale, key_scale, column, inside, is_query):
    for_query = tl.load(query_scale + column, inside, 0.0)
    return tl.where(is_query, for_query, tl.load(key_scale + column, inside, 0.0)).to(tl.float32)


def _twin(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    angles: Tensor,
    query_scale: Tensor | None,
    key_scale: Tensor | None,
    table: Tensor,
    epsilon: float,
    cache_scales: Tensor | None = None,
) -> None:
    tokens = main_records(table, TOKEN)
    kv_heads = keys.shape[1]
    positions, slots = (torch.from_numpy(tokens[name].astype(int)) for name in ("position", "slot"))
    live = qkv[: len(tokens)]
    turning = live[:, :-kv_heads]
    if query_scale is not None and key_scale is not None:
        queries = normalised(turning[:, :-kv_heads], query_scale, epsilon)
        turning = torch.cat([queries, normalised(turning[:, -kv_heads:], key_scale, epsilon)], 1)
    cos, sin = angles[positions, None].chunk(2, dim=2)
    low, high = turning.chunk(2, dim=2)
    live[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
    fresh = live[:, -2 * kv_heads :].chunk(2, dim=1)
    for index, cache in enumerate((keys, values)):
        if cache_scales is None:
            cache.index_copy_(0, slots, fresh[index])
        else:
            rounded = fp8.round_for_cache(fresh[index])
            cache.view(torch.uint8)[slots], cache_scales[index, slots] = rounded


@operation(_twin)
def rotate_and_cache(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    angles: Tensor,
    query_scale: Tensor | None,
    key_scale: Tensor | None,
    table: Tensor,
    epsilon: float,
    cache_scales: Tensor | None = None,
) -> None:
    """qkv: [tokens, heads + 2 * kv_heads, head_dim]; keys, values: [slots, kv_heads, head_dim];
    angles: [positions, head_dim], cosines and then sines; cache_scales: [2, slots, kv_heads], if
    the cache is in FP8."""
    tokens, all_heads, head_dim = qkv.shape
    kv_heads, normed = keys.shape[1], query_scale is not None
    keys, values, *scales = fp8.cache_arguments(keys, values, cache_scales)
    launch(
        _rotate_and_cache, (tokens, triton.cdiv(all_heads, _HEADS_A_PROGRAM)),
        qkv, keys, values, angles, query_scale if normed else qkv, key_scale if normed else qkv,
        table, all_heads - 2 * kv_heads, kv_heads, int(normed), epsilon, *scales,
        HALF=head_dim // 2, BLOCK=triton.next_power_of_2(head_dim // 2), HEADS=_HEADS_A_PROGRAM,
        num_warps=2,
    )  # fmt: skip
