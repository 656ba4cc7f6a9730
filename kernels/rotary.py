"""Per-head norm and rotary embedding of queries (in place) and keys, and the cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prong.kernels import fp8
from prong.kernels.launch import await_inputs, launch, operation
from prong.kernels.norm import normalised
from prong.kernels.tables import TOKEN, main_records, offsets, token_record

POSITION, SLOT, SIDE_SLOT = offsets(TOKEN, "position", "slot", "side_slot")
_HEADS_A_PROGRAM = 8


@triton.jit(do_not_specialize=["heads", "kv_heads", "normed", "gates", "slot_at"])
def _rotate_and_cache(
    qkv, keys, values, angles, query_scale, key_scale, table, heads, kv_heads, normed, epsilon,
    key_scales, value_scales, projected, gates, offset, slot_at,
    HALF: tl.constexpr, TURNING: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr,
    EARLY: tl.constexpr,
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
        # A head is taken as pairs of columns, of which the first TURNING turn.
        turns = column < TURNING
        if TURNING == HALF:
            low_at, high_at = column, column + HALF
        else:
            low_at = column + tl.where(turns, 0, TURNING)
            high_at = column + tl.where(turns, TURNING, HALF)
        place = token.to(tl.int64) * (heads + 2 * kv_heads) + head
        source = projected + (place + token * gates + tl.minimum(head, gates)) * (2 * HALF)
        raw_low = tl.load(source + low_at, inside, 0.0)
        raw_high = tl.load(source + high_at, inside, 0.0)
        low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)

        if normed != 0:
            factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
            low *= factor * (_scales(query_scale, key_scale, low_at, in_half, is_query) + offset)
            high *= factor * (_scales(query_scale, key_scale, high_at, in_half, is_query) + offset)

        angle = angles + tl.load(record + POSITION).to(tl.int64) * (2 * TURNING) + column
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + TURNING, turns, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

        entry = tl.load(record + slot_at).to(tl.int64) * kv_heads + head - heads
        cached = entry * (2 * HALF)
        key, value = keys + cached, values + cached - kv_heads * (2 * HALF)
        is_key = inside & ~is_query & ~is_value
        tl.store(qkv + place * (2 * HALF) + low_at, low, inside & is_query)
        tl.store(qkv + place * (2 * HALF) + high_at, high, inside & is_query)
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
        tl.store(key + low_at, low, is_key)
        tl.store(key + high_at, high, is_key)
        tl.store(value + low_at, raw_low, inside & is_value)
        tl.store(value + high_at, raw_high, inside & is_value)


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
    projected: Tensor | None = None,
    offset: float = 0.0,
    side: bool = False,
) -> None:
    tokens = main_records(table, TOKEN)
    kv_heads = keys.shape[1]
    names = ("position", "side_slot" if side else "slot")
    positions, slots = (torch.from_numpy(tokens[name].astype(int)) for name in names)
    live = qkv[: len(tokens)]
    if projected is not None:
        given = projected[: len(tokens)]
        torch.cat([given[:, : -2 * kv_heads : 2], given[:, -2 * kv_heads :]], 1, out=live)
    turning = live[:, :-kv_heads]
    if query_scale is not None and key_scale is not None:
        queries = normalised(turning[:, :-kv_heads], query_scale, epsilon, offset)
        turning = torch.cat(
            [queries, normalised(turning[:, -kv_heads:], key_scale, epsilon, offset)], 1
        )
    cos, sin = angles[positions, None].chunk(2, dim=2)
    low, high, still = turning.tensor_split([cos.shape[2], angles.shape[1]], dim=2)
    live[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin, still], 2)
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
    projected: Tensor | None = None,
    offset: float = 0.0,
    side: bool = False,
) -> None:
    """qkv: [tokens, heads + 2 * kv_heads, head_dim]; keys, values: [slots, kv_heads, head_dim];
    angles: cosines and then sines, for each position and as many leading columns as turn;
    cache_scales: [2, slots, kv_heads], if the cache is in FP8. `projected`, if given, is read in
    place of qkv, and has a gate after each query head. `offset` is added to the norms' scales.
    `side`: write to the tokens' side slots."""
    tokens, all_heads, head_dim = qkv.shape
    kv_heads, normed = keys.shape[1], query_scale is not None
    projected = qkv if projected is None else projected
    keys, values, *scales = fp8.cache_arguments(keys, values, cache_scales)
    launch(
        _rotate_and_cache, (tokens, triton.cdiv(all_heads, _HEADS_A_PROGRAM)),
        qkv, keys, values, angles, query_scale if normed else qkv, key_scale if normed else qkv,
        table, all_heads - 2 * kv_heads, kv_heads, int(normed), epsilon, *scales,
        projected, projected.shape[1] - all_heads, offset, (SIDE_SLOT if side else SLOT).value,
        HALF=head_dim // 2, TURNING=angles.shape[1] // 2,
        BLOCK=triton.next_power_of_2(head_dim // 2), HEADS=_HEADS_A_PROGRAM, num_warps=2,
    )  # fmt: skip
