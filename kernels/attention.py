"""Paged attention, for prefill, split decode and shared prefixes alike.

Keys are cut into segments at absolute positions. Each segment starts from an empty softmax state,
and states are folded left to right, either inside one program or from stored partials. No sum's
order depends on the tile of queries, so a token's bits depend on its own context alone.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import fp8
from .attention_tiles import FORKING, Height, attention_tile
from .attention_twin import attend_in_torch
from .launch import await_inputs, launch, operation
from .soft_cap import capped
from .tables import ITEM, SECOND_AT, SECOND_COUNT, TOKEN, offsets, token_record, words

_MOST_PROGRAMS = 4096
_HEADS_A_MERGE = 4
_NO_WINDOW = tl.constexpr(2**30)

ROW, POSITION, FIRST_PARTIAL, PARTIALS, AHEAD, FULL_AHEAD = offsets(
    TOKEN, "row", "position", "first_partial", "partials", "ahead", "full_ahead"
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
def _is_within(offset, size):
    """0 <= offset < size, in one comparison: a negative offset wraps round."""
    return offset.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def _weight_unit(dtype: tl.constexpr):
    return 1.0 if dtype == tl.float32 else 2.0**-22


@triton.jit
def _row_sums(shares, dtype: tl.constexpr):
    """In whole numbers of `_weight_unit`, so that they do not depend on how a tile lies among its
    threads. float32 has one tile, and needs more bits. A share must be under 2, as it is while
    scores are under 2**24."""
    if dtype == tl.float32:
        return tl.sum(shares, 1)
    else:
        # Beside 2, a float's last bit is that unit. The bits of the twos overflow and vanish.
        return tl.sum((shares + 2.0).to(tl.int32, bitcast=True), 1).to(tl.float32)


@triton.jit
def _absorb_tile(
    peak, weight, total, queries, keys, values, key_scales, value_scales, entries, present, visible,
    scale, cap, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """Adds one tile of keys to a softmax state. With no `visible`, every query sees every key."""
    columns = tl.arange(0, queries.shape[1])[None, :]
    dtype: tl.constexpr = queries.dtype
    key_tile = _load_cached(keys, key_scales, entries, present, columns, HEAD_DIM, dtype)
    scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee")
    if cap is not None:
        scores, scale = capped(scores * scale, cap), 1.0
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    joint = tl.maximum(peak, tl.max(scores, 1) * scale)
    decay = tl.exp2(peak - joint)
    shares = tl.exp2(tl.fma(scores, scale, -joint[:, None]))
    weight = tl.fma(weight, decay, _row_sums(shares, dtype))
    value_tile = _load_cached(values, value_scales, entries, present, columns, HEAD_DIM, dtype)
    total = tl.dot(shares.to(dtype), value_tile, total * decay[:, None], input_precision="ieee")
    return joint, weight, total


@triton.jit
def _absorb_keys(
    peak, weight, total, queries, keys, values, key_scales, value_scales, slots, kv_heads, kv_head,
    newest, oldest, start, end, reach, scale, cap,
    HEAD_DIM: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds one row's keys from `start` to `end` to a softmax state, a tile at a time. A query sees
    `reach` keys, up to its `newest`."""
    for first in range(start, end, KEYS):
        at = first + tl.arange(0, KEYS)
        # Slots past the end or before the window may hold anything, NaN included: none is read.
        present = (at >= oldest) & (at < end) if MASKED else tl.full((KEYS,), True, tl.int1)
        entries = _entries(slots + first, present, kv_heads, kv_head)
        behind = newest[:, None] - at[None, :]
        peak, weight, total = _absorb_tile(
            peak, weight, total, queries, keys, values, key_scales, value_scales, entries, present,
            _is_within(behind, reach) if MASKED else None, scale, cap, HEAD_DIM,
        )  # fmt: skip
    return peak, weight, total


@triton.jit
def _absorb_own_keys(
    peak, weight, total, queries, keys, values, key_scales, value_scales, slot_table, context,
    kv_heads, kv_head, table, group, item, start, end, window, scale, cap,
    HEAD_DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Adds each token's own keys from `start` to `end` to its queries' states. The tokens take
    turns in one loop, so that the next one's tile is fetched ahead."""
    first_token, count = tl.load(item + FIRST_TOKEN), tl.load(item + TOKENS)
    turn, first = 0, start
    for _ in range(tl.cdiv(end - start, KEYS) * count):
        record = token_record(table, first_token + turn)
        behind = tl.load(record + POSITION) - first - tl.arange(0, KEYS)
        present = _is_within(behind, window)
        slots = slot_table + tl.load(record + ROW).to(tl.int64) * context
        entries = _entries(slots + first, present, kv_heads, kv_head)
        next_peak, next_weight, next_total = _absorb_tile(
            peak, weight, total, queries, keys, values, key_scales, value_scales, entries, present,
            present[None, :], scale, cap, HEAD_DIM,
        )  # fmt: skip
        # A mask on the scores would not do: a share of 0 in another token's NaN is NaN.
        mine = _is_within(tl.arange(0, queries.shape[0]) - turn * group, group)
        peak, weight = tl.where(mine, next_peak, peak), tl.where(mine, next_weight, weight)
        total = tl.where(mine[:, None], next_total, total)
        first += tl.where(turn + 1 == count, KEYS, 0)
        turn = tl.where(turn + 1 == count, 0, turn + 1)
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
    FORKS: tl.constexpr, SEES_AHEAD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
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
        earliest, latest = tl.min(positions), tl.max(positions)
        newest, reach = positions, window
        if SEES_AHEAD:
            # Every layer has the partials of those that see furthest.
            latest = tl.max(positions + tl.load(records + AHEAD))
            ahead = tl.load(records + tl.where(window < _NO_WINDOW, AHEAD, FULL_AHEAD))
            newest, reach = positions + ahead, (window + ahead)[:, None]
        # Rows that are further on may have given up the slots that the earliest token still sees.
        row = tl.max(tl.where(positions == earliest, tl.load(records + ROW), 0))
        slots = slot_table + row.to(tl.int64) * context

        oldest = earliest - window + 1
        start = tl.maximum(tl.load(item + KEY_START), oldest) // KEYS * KEYS
        key_end, is_first = tl.load(item + KEY_END), tl.load(item + PARTIAL) == 0
        end = tl.minimum(key_end, latest + 1)
        fork = tl.minimum(tl.maximum(tl.load(item + FORK), start), end)
        # A token whose keys are all in this item has no partials.
        finishes, splits = is_first & (earliest < key_end), ~is_first | (latest >= key_end)
        await_inputs(EARLY)
        queries = tl.load(qkv + query_at + columns, live[:, None] & (columns < HEAD_DIM), 0.0)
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
                    value_scales, slots, kv_heads, kv_head, newest, oldest,
                    clear if masked else low, high if masked else clear, reach, scale, cap,
                    HEAD_DIM, KEYS, masked,
                )  # fmt: skip
            peak, weight, total = _fold(peak, weight, total, own_peak, own_weight, own_total)
        if FORKS and fork < end:
            # There was one segment, and folding it into an empty state changed nothing.
            peak, weight, total = _absorb_own_keys(
                peak, weight, total, queries, keys, values, key_scales, value_scales, slot_table,
                context, kv_heads, kv_head, table, group, item, fork, end, window, scale, cap,
                HEAD_DIM, KEYS,
            )  # fmt: skip

        weight *= _weight_unit(queries.dtype)
        if finishes:
            token, head, live = _queries_of(item, kv_head, group, ROWS)
            live &= tl.load(token_record(table, token) + PARTIALS) == 1
            target = out + (token * heads + head).to(tl.int64)[:, None] * HEAD_DIM + columns
            attended = _finish(peak, weight, total, sinks, head, live)
            tl.store(target, attended, live[:, None] & (columns < HEAD_DIM))
        if splits:
            token, head, live = _queries_of(item, kv_head, group, ROWS)
            records = token_record(table, token)
            live &= tl.load(records + PARTIALS) > 1
            state = (tl.load(records + FIRST_PARTIAL) + tl.load(item + PARTIAL)) * heads + head
            tl.store(partial_stats + 2 * state, peak, live)
            tl.store(partial_stats + 2 * state + 1, weight, live)
            sums = partial_sums + state[:, None] * HEAD_DIM + columns
            tl.store(sums, total, live[:, None] & (columns < HEAD_DIM))
    await_inputs(EARLY)


@triton.jit(do_not_specialize=["heads", "window"])
def _merge(
    out, sinks, table, partial_sums, partial_stats, heads, window, segment,
    HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    record = token_record(table, token)
    live = token < tl.load(table)
    partials, position = tl.load(record + PARTIALS, live, 1), tl.load(record + POSITION, live)
    end = tl.load(record + FIRST_PARTIAL, live) + partials
    newest = position + tl.load(record + AHEAD, live)
    await_inputs(EARLY)
    if partials > 1:
        head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
        columns = tl.arange(0, BLOCK)[None, :]
        inside = (head < heads)[:, None] & (columns < HEAD_DIM)
        # The last partial is the newest key's segment. Those before the window are empty, or were
        # never written.
        seen = newest // segment - tl.maximum(position - window + 1, 0) // segment + 1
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
    height: Height = "usual",
) -> None:
    """Attends to the cache from qkv's queries. out: [tokens, heads, head_dim]. `window` is 0 for
    full attention; `segment` is a multiple of 64, and the one that the table's items were planned
    with. `scale` multiplies the scores, in place of 1 / sqrt(head_dim). `window_items`: take the
    items of `window_section`. With a `cap`, scaled scores become cap * tanh(score / cap).
    No item may have more queries than a tile of that `height`, nor fork unless that is short or
    usual. Only the two-way tile takes tokens that see ahead."""
    tokens, heads, head_dim = out.shape
    kv_heads, block = keys.shape[1], max(16, triton.next_power_of_2(head_dim))
    tile = attention_tile(head_dim, out.itemsize, height)
    window, scale = window or _NO_WINDOW.value, scale or head_dim**-0.5
    programs = min(max(2 * tokens, 32) * kv_heads, _MOST_PROGRAMS)
    launch(
        _attend, (programs,), out, qkv, *fp8.cache_arguments(keys, values, cache_scales), sinks,
        slot_table, table, *partials, slot_table.shape[1], heads, kv_heads, window,
        int(window_items), segment, LOG2_E.value * scale, LOG2_E.value * cap or None,
        HEAD_DIM=head_dim, BLOCK=block, ROWS=tile.rows, KEYS=tile.keys,
        FORKS=height in FORKING, SEES_AHEAD=height == "two-way",
        num_warps=tile.warps, num_stages=tile.stages,
        # Left to itself, ptxas spills from a short tile to fit one more program.
        maxnreg=255 if height == "short" else None,
    )  # fmt: skip
    launch(
        _merge, (tokens, triton.cdiv(heads, _HEADS_A_MERGE)), out, sinks, table, *partials, heads,
        window, segment, HEAD_DIM=head_dim, BLOCK=block, HEADS=_HEADS_A_MERGE,
    )  # fmt: skip
