"""Paged attention, for prefill, split decode and shared prefixes alike.

Keys are cut into segments at absolute positions. Each segment starts from an empty softmax state,
and states are folded left to right, either inside one program or from stored partials. Every
tile of queries runs the same compiled code, so a token's bits depend on its own context alone.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import fp8
from .attention_twin import attend_in_torch
from .launch import await_inputs, launch, operation
from .soft_cap import capped
from .tables import ITEM, SECOND_AT, SECOND_COUNT, TOKEN, offsets, token_record, words

TILE_ROWS = 64
_MOST_PROGRAMS = 4096
_HEADS_A_MERGE = 4

ROW, POSITION, FIRST_PARTIAL, PARTIALS = offsets(
    TOKEN, "row", "position", "first_partial", "partials"
)
FIRST_TOKEN, TOKENS, KEY_START, FORK, KEY_END, PARTIAL = offsets(
    ITEM, "first_token", "tokens", "key_start", "fork", "key_end", "partial"
)
ITEM_WORDS = tl.constexpr(words(ITEM))
# Finite, so that a state with no keys folds as an exact no-op and never as inf - inf.
NO_PEAK = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


class Partials(NamedTuple):
    """Softmax states of split tokens, in float32."""

    sums: Tensor  # room for [partials, heads, head_dim]
    stats: Tensor  # [partials, heads, 2]: the peak score, and the total weight under it


def tile_rows(head_dim: int) -> int:
    """The queries in a tile. Wide heads have fewer, so that their sums fit in registers."""
    return TILE_ROWS if head_dim <= 256 else TILE_ROWS // 2


@triton.jit
def _empty_state(ROWS: tl.constexpr, BLOCK: tl.constexpr):
    peak = tl.full((ROWS,), NO_PEAK, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)


@triton.jit
def _fold(peak, weight, total, next_peak, next_weight, next_total):
    """Joins two softmax states: a peak score, the weight under it, and the weighted values."""
    joint = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - joint), tl.exp2(next_peak - joint)
    weight = tl.fma(weight, old, next_weight * new)
    return joint, weight, tl.fma(total, old[:, None], next_total * new[:, None])


@triton.jit
def _finish(peak, weight, total, sinks, head, wanted):
    """A state's result. A sink is one more score with no value, and always joins last."""
    if sinks is not None:
        weight += tl.exp2(tl.load(sinks + head, wanted, 0.0).to(tl.float32) * LOG2_E - peak)
    return total / weight[:, None]


@triton.jit
def _entries(slots, present, kv_heads, kv_head):
    """A tile's indexes in the cache. They fit 32 bits, so that an address takes one multiply."""
    nth = tl.arange(0, present.shape[0])
    # Spelt this way, a thread's loads compile to one address and constant offsets.
    slot = tl.load(slots + nth % 8 + nth // 8 * 8, present, 0)
    return (slot * kv_heads + kv_head).to(tl.uint32).to(tl.int64)


@triton.jit
def _load_cached(
    cache, scales, entries, present, columns, HEAD_DIM: tl.constexpr, dtype: tl.constexpr
):
    readable = present[:, None] & (columns < HEAD_DIM)
    tile = tl.load(cache + columns + entries[:, None] * HEAD_DIM, readable, 0.0)
    if scales is not None:
        tile = fp8.decode(tile, dtype) * tl.load(scales + entries, present, 0.0).to(dtype)[:, None]
    return tile


@triton.jit
def _is_seen(behind, window):
    """One comparison: a key that is ahead of the query wraps round, far behind it."""
    return behind.to(tl.uint32) < window.to(tl.uint32)


@triton.jit
def _absorb_tile(
    peak, weight, total, queries, keys, values, key_scales, value_scales, entries, present, visible,
    scale, cap, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """Adds one tile of keys to a softmax state. With no `visible`, every query sees every key."""
    columns = tl.arange(0, queries.shape[1])[None, :]
    dtype: tl.constexpr = queries.dtype
    key_tile = _load_cached(keys, key_scales, entries, present, columns, HEAD_DIM, dtype)
    scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee") * scale
    if cap is not None:
        scores = capped(scores, cap)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    joint = tl.maximum(peak, tl.max(scores, 1))
    decay = tl.exp2(peak - joint)
    shares = tl.exp2(scores - joint[:, None])
    weight = tl.fma(weight, decay, tl.sum(shares, 1))
    value_tile = _load_cached(values, value_scales, entries, present, columns, HEAD_DIM, dtype)
    total = tl.dot(shares.to(dtype), value_tile, total * decay[:, None], input_precision="ieee")
    return joint, weight, total


@triton.jit
def _absorb_keys(
    peak, weight, total, queries, keys, values, key_scales, value_scales, slots, kv_heads, kv_head,
    positions, oldest, start, end, window, scale, cap,
    HEAD_DIM: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds one row's keys from `start` to `end` to a softmax state, a tile at a time."""
    for first in range(start, end, KEYS):
        at = first + tl.arange(0, KEYS)
        # Slots past the end or before the window may hold anything, NaN included: none is read.
        present = (at >= oldest) & (at < end) if MASKED else tl.full((KEYS,), True, tl.int1)
        entries = _entries(slots + first, present, kv_heads, kv_head)
        behind = positions[:, None] - at[None, :]
        peak, weight, total = _absorb_tile(
            peak, weight, total, queries, keys, values, key_scales, value_scales, entries, present,
            _is_seen(behind, window) if MASKED else None, scale, cap, HEAD_DIM,
        )  # fmt: skip
    return peak, weight, total


@triton.jit
def _absorb_own_keys(
    peak, weight, total, queries, keys, values, key_scales, value_scales, slot_table, context,
    kv_heads, kv_head, table, token, item, start, end, window, scale, cap,
    HEAD_DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Adds each token's own keys from `start` to `end` to its queries' states. The tokens take
    turns in one loop, so that the next one's tile is fetched ahead."""
    first_token, count = tl.load(item + FIRST_TOKEN), tl.load(item + TOKENS)
    for step in range(tl.cdiv(end - start, KEYS) * count):
        turn, first = first_token + step % count, start + step // count * KEYS
        record = token_record(table, turn)
        behind = tl.load(record + POSITION) - first - tl.arange(0, KEYS)
        present = _is_seen(behind, window)
        slots = slot_table + tl.load(record + ROW).to(tl.int64) * context
        entries = _entries(slots + first, present, kv_heads, kv_head)
        next_peak, next_weight, next_total = _absorb_tile(
            peak, weight, total, queries, keys, values, key_scales, value_scales, entries, present,
            present[None, :], scale, cap, HEAD_DIM,
        )  # fmt: skip
        # A mask on the scores would not do: a share of 0 in another token's NaN is NaN.
        mine = token == turn
        peak, weight = tl.where(mine, next_peak, peak), tl.where(mine, next_weight, weight)
        total = tl.where(mine[:, None], next_total, total)
    return peak, weight, total


@triton.jit
def _afresh(value):
    """The same int32, but the compiler can neither hoist nor reuse what is derived from it."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int32, False, 1)


@triton.jit
def _queries_of(item, kv_head, group, ROWS: tl.constexpr):
    """Each query's token and head, and whether it is live or only fills the tile. Keeping these
    would spill registers, so each use asks again."""
    places, group = tl.arange(0, ROWS).to(tl.uint32), _afresh(group).to(tl.uint32)
    nth, count = (places // group).to(tl.int32), tl.load(item + TOKENS)
    token = tl.load(item + FIRST_TOKEN) + tl.minimum(nth, count - 1)
    return token, (kv_head * group + places % group).to(tl.int32), nth < count


@triton.jit(do_not_specialize=["context", "heads", "kv_heads", "window", "window_items"])
def _attend(
    out, qkv, keys, values, key_scales, value_scales, sinks, slot_table, table,
    partial_sums, partial_stats, context, heads, kv_heads, window, window_items, segment, scale,
    cap, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    group = heads // kv_heads
    columns = tl.arange(0, BLOCK)[None, :]
    items, item_count = table + tl.load(table + SECOND_AT), tl.load(table + SECOND_COUNT)
    if window_items != 0:
        tokens = tl.load(table)
        items = token_record(table, tokens) + 1
        item_count = tl.load(items - 1, tokens > 0, 0)
    for work in range(tl.program_id(0), item_count * kv_heads, tl.num_programs(0)):
        item, kv_head = items + work // kv_heads * ITEM_WORDS, work % kv_heads
        token, head, live = _queries_of(item, kv_head, group, ROWS)
        records = token_record(table, token)
        positions = tl.load(records + POSITION)
        query_at = (token.to(tl.int64) * (heads + 2 * kv_heads) + head)[:, None] * HEAD_DIM
        queries = tl.load(qkv + query_at + columns, live[:, None] & (columns < HEAD_DIM), 0.0)
        earliest, latest = tl.min(positions), tl.max(positions)
        # Rows that are further on may have given up the slots that the earliest token still sees.
        row = tl.max(tl.where(positions == earliest, tl.load(records + ROW), 0))
        slots = slot_table + row.to(tl.int64) * context

        oldest = earliest - window + 1
        start = tl.maximum(tl.load(item + KEY_START), oldest) // KEYS * KEYS
        end = tl.minimum(tl.load(item + KEY_END), latest + 1)
        fork = tl.minimum(tl.maximum(tl.load(item + FORK), start), end)
        peak, weight, total = _empty_state(ROWS, BLOCK)
        for boundary in range(start // segment * segment, fork, segment):
            low, high = tl.maximum(boundary, start), tl.minimum(boundary + segment, fork)
            # Up to here every query sees every key.
            clear = tl.minimum(tl.maximum((earliest + 1) // KEYS * KEYS, low), high)
            clear = tl.where(latest - low < window, clear, low)
            own_peak, own_weight, own_total = _empty_state(ROWS, BLOCK)
            for masked in tl.static_range(2):
                own_peak, own_weight, own_total = _absorb_keys(
                    own_peak, own_weight, own_total, queries, keys, values, key_scales,
                    value_scales, slots, kv_heads, kv_head, positions, oldest,
                    clear if masked else low, high if masked else clear, window, scale, cap,
                    HEAD_DIM, KEYS, masked,
                )  # fmt: skip
            peak, weight, total = _fold(peak, weight, total, own_peak, own_weight, own_total)
        if fork < end:
            # There was one segment, and folding it into an empty state changed nothing.
            token, head, live = _queries_of(item, kv_head, group, ROWS)
            peak, weight, total = _absorb_own_keys(
                peak, weight, total, queries, keys, values, key_scales, value_scales, slot_table,
                context, kv_heads, kv_head, table, token, item, fork, end, window, scale, cap,
                HEAD_DIM, KEYS,
            )  # fmt: skip

        # A token whose keys are all in this item has no partials.
        partial, key_end = tl.load(item + PARTIAL), tl.load(item + KEY_END)
        if (partial == 0) & (earliest < key_end):
            token, head, live = _queries_of(item, kv_head, group, ROWS)
            live &= tl.load(token_record(table, token) + PARTIALS) == 1
            target = out + (token * heads + head).to(tl.int64)[:, None] * HEAD_DIM + columns
            attended = _finish(peak, weight, total, sinks, head, live)
            tl.store(target, attended, live[:, None] & (columns < HEAD_DIM))
        if (partial > 0) | (latest >= key_end):
            token, head, live = _queries_of(item, kv_head, group, ROWS)
            records = token_record(table, token)
            live &= tl.load(records + PARTIALS) > 1
            state = (tl.load(records + FIRST_PARTIAL) + partial) * heads + head
            tl.store(partial_stats + 2 * state, peak, live)
            tl.store(partial_stats + 2 * state + 1, weight, live)
            sums = partial_sums + state[:, None] * HEAD_DIM + columns
            tl.store(sums, total, live[:, None] & (columns < HEAD_DIM))


@triton.jit(do_not_specialize=["heads", "window"])
def _merge(
    out, sinks, table, partial_sums, partial_stats, heads, window, segment,
    HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token = tl.program_id(0)
    record = token_record(table, token)
    partials = tl.load(record + PARTIALS, token < tl.load(table), 1)
    if partials > 1:
        head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
        columns = tl.arange(0, BLOCK)[None, :]
        inside = (head < heads)[:, None] & (columns < HEAD_DIM)
        end, position = tl.load(record + FIRST_PARTIAL) + partials, tl.load(record + POSITION)
        # The last partial is the token's own segment. Those before its window are empty, or were
        # never written.
        seen = position // segment - tl.maximum(position - window + 1, 0) // segment + 1
        peak, weight, total = _empty_state(HEADS, BLOCK)
        for partial in tl.range(end - tl.minimum(seen, partials), end, num_stages=4):
            state = partial * heads + head
            peak, weight, total = _fold(
                peak, weight, total,
                tl.load(partial_stats + 2 * state, head < heads, 0.0),
                tl.load(partial_stats + 2 * state + 1, head < heads, 1.0),
                tl.load(partial_sums + state[:, None] * HEAD_DIM + columns, inside, 0.0),
            )  # fmt: skip
        target = out + (token.to(tl.int64) * heads + head)[:, None] * HEAD_DIM + columns
        tl.store(target, _finish(peak, weight, total, sinks, head, head < heads), inside)


@operation(attend_in_torch)
def attend(
    out: Tensor,
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    slot_table: Tensor,
    table: Tensor,
    partials: Partials,
    window: int,
    segment: int,
    cache_scales: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    window_items: bool = False,
    cap: float = 0.0,
) -> None:
    """Attends to the cache from qkv's queries. out: [tokens, heads, head_dim]. `window` is 0 for
    full attention; `segment` is a multiple of 64, and the one that the table's items were planned
    with. `scale` multiplies the scores, in place of 1 / sqrt(head_dim). `window_items`: take the
    items of `window_section`. With a `cap`, scaled scores become cap * tanh(score / cap)."""
    tokens, heads, head_dim = out.shape
    kv_heads, block = keys.shape[1], max(16, triton.next_power_of_2(head_dim))
    row_bytes = block * out.itemsize
    window, scale = window or 2**30, scale or head_dim**-0.5
    programs = min(max(2 * tokens, 32) * kv_heads, _MOST_PROGRAMS)
    # The tile depends on the model alone, and fits the 99 KB cards. Slots are loaded before keys
    # are, so it takes five stages to have two tiles of keys in flight.
    launch(
        _attend, (programs,), out, qkv, *fp8.cache_arguments(keys, values, cache_scales), sinks,
        slot_table, table, *partials, slot_table.shape[1], heads, kv_heads, window,
        int(window_items), segment, LOG2_E.value * scale, LOG2_E.value * cap or None,
        HEAD_DIM=head_dim, BLOCK=block, ROWS=tile_rows(head_dim),
        KEYS=16 if out.itemsize == 4 else 64 if row_bytes <= 256 else 32,
        num_warps=4 if row_bytes <= 256 else 8,
        num_stages=1 if out.itemsize == 4 else 5 if row_bytes <= 256 else 3,
    )  # fmt: skip
    launch(
        _merge, (tokens, triton.cdiv(heads, _HEADS_A_MERGE)), out, sinks, table, *partials, heads,
        window, segment, HEAD_DIM=head_dim, BLOCK=block, HEADS=_HEADS_A_MERGE,
    )  # fmt: skip
