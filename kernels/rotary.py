"""Per-head norm and rotary embedding of queries (in place) and keys, and the cache write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import fp8
from .launch import await_inputs, launch, operation
from .norm import normalised
from .tables import TOKEN, main_records, offsets, token_record

POSITION, ROPE_OFFSET, SLOT, SIDE_SLOT = offsets(
    TOKEN, "position", "rope_offset", "slot", "side_slot"
)
_HEADS_A_PROGRAM = 8


class Rotation(NamedTuple):
    """How a model departs from the plain form."""

    # A turning column's partner is half a head away, however few turn.
    spread: bool = False
    # Values are normalised as well, with no scale.
    value_norm: bool = False
    # Queries are multiplied by 1 + growth * log(1 + position // stride).
    growth: float = 0.0
    stride: int = 1


_PLAIN = Rotation()


@triton.jit(do_not_specialize=["heads", "kv_heads", "normed", "given", "slot_at", "stride"])
def _rotate_and_cache(
    qkv, keys, values, angles, query_scale, key_scale, table, heads, kv_heads, normed, epsilon,
    key_scales, value_scales, projected, given, offset, slot_at, growth, stride,
    HALF: tl.constexpr, TURNING: tl.constexpr, SPREAD: tl.constexpr, BLOCK: tl.constexpr,
    HEADS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    if token < tl.load(table):
        record = token_record(table, token)
        head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
        column = tl.arange(0, BLOCK)[None, :]
        in_half = column < HALF
        exists = head < tl.where(given == heads, heads, heads + 2 * kv_heads)
        inside = in_half & exists
        is_query, is_value = head < heads, head >= heads + kv_heads
        # A head is taken as pairs of columns, of which the first TURNING turn.
        turns = column < TURNING
        if TURNING == HALF or SPREAD:
            low_at, high_at = column, column + HALF
        else:
            low_at = column + tl.where(turns, 0, TURNING)
            high_at = column + tl.where(turns, TURNING, HALF)
        place = token.to(tl.int64) * (heads + 2 * kv_heads) + head
        gates = tl.maximum(given - heads - 2 * kv_heads, 0)
        source_head = tl.where(head < given, head + tl.minimum(head, gates), head - kv_heads)
        source = projected + (token.to(tl.int64) * given + source_head) * (2 * HALF)
        position, slot = tl.load(record + POSITION), tl.load(record + slot_at)
        angle_row = position + tl.load(record + ROPE_OFFSET)
        angle = angles + angle_row.to(tl.int64) * (2 * TURNING) + column
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + TURNING, turns, 0.0)
        low_scales = _scales(query_scale, key_scale, low_at, in_half & (normed != 0), is_query)
        high_scales = _scales(query_scale, key_scale, high_at, in_half & (normed != 0), is_query)

        await_inputs(EARLY)
        raw_low = tl.load(source + low_at, inside, 0.0)
        raw_high = tl.load(source + high_at, inside, 0.0)
        low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)

        if normed != 0:
            factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
            if normed > 1:
                raw_low = (low * factor).to(raw_low.dtype)
                raw_high = (high * factor).to(raw_low.dtype)
            low *= factor * (low_scales + offset)
            high *= factor * (high_scales + offset)

        low, high = low * cos - high * sin, high * cos + low * sin

        entry = slot.to(tl.int64) * kv_heads + head - heads
        cached = entry * (2 * HALF)
        key, value = keys + cached, values + cached - kv_heads * (2 * HALF)
        is_key = inside & ~is_query & ~is_value
        gain = 1 + growth * tl.log((1 + position // stride).to(tl.float32))
        tl.store(qkv + place * (2 * HALF) + low_at, low * gain, inside & is_query)
        tl.store(qkv + place * (2 * HALF) + high_at, high * gain, inside & is_query)
        if key_scales is not None:
            low = tl.where(is_value, raw_low, low.to(raw_low.dtype)).to(tl.float32)
            high = tl.where(is_value, raw_high, high.to(raw_low.dtype)).to(tl.float32)
            peak = tl.max(tl.where(inside, tl.maximum(tl.abs(low), tl.abs(high)), 0.0), 1)
            scale = fp8.cache_scale_for(peak)[:, None]
            tl.store(key_scales + entry, scale, exists & ~is_query & ~is_value)
            tl.store(value_scales + entry - kv_heads, scale, exists & is_value)
            low, high = fp8.encode(low, scale), fp8.encode(high, scale)
            raw_low, raw_high = low, high
        tl.store(key + low_at, low, is_key)
        tl.store(key + high_at, high, is_key)
        tl.store(value + low_at, raw_low, inside & is_value)
        tl.store(value + high_at, raw_high, inside & is_value)
    else:
        await_inputs(EARLY)


@triton.jit
def _scales(query_scale, key_scale, column, inside, is_query):
    for_query = tl.load(query_scale + column, inside, 0.0)
    return tl.where(is_query, for_query, tl.load(key_scale + column, inside, 0.0)).to(tl.float32)


def _turned(heads: Tensor, angles: Tensor, spread: bool) -> Tensor:
    cos, sin = angles.chunk(2, dim=2)
    pairs = cos.shape[2]
    second = heads.shape[2] // 2 if spread else pairs
    low, between, high, rest = heads.tensor_split([pairs, second, second + pairs], dim=2)
    return torch.cat([low * cos - high * sin, between, high * cos + low * sin, rest], 2)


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
    rotation: Rotation = _PLAIN,
) -> None:
    tokens = main_records(table, TOKEN)
    kv_heads = keys.shape[1]
    names = ("position", "rope_offset", "side_slot" if side else "slot")
    positions, rope_offsets, slots = (torch.from_numpy(tokens[name].astype(int)) for name in names)
    heads = qkv.shape[1] - 2 * kv_heads
    given = (qkv if projected is None else projected)[: len(tokens)]
    # Queries, with any gates between them, and then keys, unless the layer has none.
    step = 2 if given.shape[1] > qkv.shape[1] else 1
    turning = given[:, : step * heads + kv_heads]
    if step > 1:
        turning = torch.cat([turning[:, :-kv_heads:2], turning[:, -kv_heads:]], 1)
    if query_scale is not None:
        scales = (query_scale, query_scale if key_scale is None else key_scale)
        parts = zip(turning.tensor_split([heads], 1), scales, strict=True)
        turning = torch.cat([normalised(*part, epsilon, offset) for part in parts], 1)
    turned = _turned(turning, angles[positions + rope_offsets, None], rotation.spread)
    if rotation.growth:
        turned[:, :heads] *= (
            1 + rotation.growth * (positions // rotation.stride).log1p()[:, None, None]
        )
    qkv[: len(tokens), :heads] = turned[:, :heads]
    if given.shape[1] == heads:
        return
    fresh = [turned[:, heads:].to(qkv.dtype), given[:, -kv_heads:]]
    if rotation.value_norm:
        fresh[1] = torch.rms_norm(fresh[1].float(), qkv.shape[2:], eps=epsilon).to(qkv.dtype)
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
    rotation: Rotation = _PLAIN,
) -> None:
    """Normalises and turns queries and keys, and writes keys and values to the tokens' slots.

    qkv: [tokens, heads + 2 * kv_heads, head_dim]; keys, values: [slots, kv_heads, head_dim];
    angles: cosines and then sines, for each position and as many columns as turn;
    cache_scales: [2, slots, kv_heads], if the cache is in FP8. `offset` is added to the norms'
    scales. `side`: write to the tokens' side slots.

    `projected`, if given, is read in place of qkv, and its heads say what it holds: a gate after
    each query, or keys that serve as values too, or queries alone.
    """
    tokens, all_heads, head_dim = qkv.shape
    kv_heads, projected = keys.shape[1], qkv if projected is None else projected
    normed = 0 if query_scale is None else 1 + rotation.value_norm
    query_scale = qkv if query_scale is None else query_scale
    keys, values, *scales = fp8.cache_arguments(keys, values, cache_scales)
    launch(
        _rotate_and_cache, (tokens, triton.cdiv(all_heads, _HEADS_A_PROGRAM)),
        qkv, keys, values, angles, query_scale, query_scale if key_scale is None else key_scale,
        table, all_heads - 2 * kv_heads, kv_heads, normed, epsilon, *scales,
        projected, projected.shape[1], offset, (SIDE_SLOT if side else SLOT).value,
        rotation.growth, rotation.stride,
        HALF=head_dim // 2, TURNING=angles.shape[1] // 2, SPREAD=rotation.spread,
        BLOCK=triton.next_power_of_2(head_dim // 2), HEADS=_HEADS_A_PROGRAM, num_warps=2,
    )  # fmt: skip
