"""The gated delta rule, a token at a time, for prefill and decode alike.

    state = decay * state;  state += rate * (value - state @ key) * key.T;  out = state @ query

The rows of a head's state are independent, so one warp keeps a few of them in registers for a
whole span. Every token goes through the same compiled loop and the state is stored as it is held,
in float32, so the bits do not depend on where spans are cut.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cards import tuning
from .launch import await_inputs, launch, operation
from .recurrent_spans import (
    CHECKPOINT,
    CHECKPOINT_AFTER,
    FIRST_TOKEN,
    GUESSED,
    SPAN_WORDS,
    TARGET,
    TOKENS,
    find_spans,
    read_spans,
    source_slot,
)

_MOST_SPANS_AT_ONCE = 32


@triton.jit
def _dot(left, right):
    return tl.sum(tl.sum(left * right, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit(do_not_specialize=["context", "key_heads", "value_heads", "part_heads"])
def _delta_rule(
    mixed, factors, states, later_states, side_table, table, context, key_heads, value_heads,
    part_heads, slot_size, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    all_spans, span_count, _, _ = find_spans(table)
    head = tl.program_id(0) // (HEAD_DIM // ROWS)
    # Rows are numbered through all the heads. Each is held in quarters, as [ROWS, 4, columns]:
    # it then lies in eight lanes and not 32, and its sums need few exchanges.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    columns = tl.arange(0, 4)[None, :, None] * (HEAD_DIM // 4) + tl.arange(0, HEAD_DIM // 4)
    part = head // part_heads
    cells = tl.where(part == 0, states, later_states)
    cells += (rows - part * part_heads * HEAD_DIM) * HEAD_DIM + columns
    channels = (2 * key_heads + value_heads) * HEAD_DIM
    queries = mixed + head // (value_heads // key_heads) * HEAD_DIM + columns
    values = mixed + 2 * key_heads * HEAD_DIM + rows
    for index in range(tl.program_id(1), span_count, tl.num_programs(1)):
        span = all_spans + index * SPAN_WORDS
        first, count = tl.load(span + FIRST_TOKEN), tl.load(span + TOKENS)
        after, sure = tl.load(span + CHECKPOINT_AFTER), count - tl.load(span + GUESSED)
        source = source_slot(span, side_table, context)
        state = tl.load(cells + source.to(tl.int64) * slot_size, source >= 0, 0.0)
        # Leg 0 ends at the checkpoint, if there is one, and leg 2 is the guesses.
        for leg in range((after == 0).to(tl.int32), 2 + (sure < count).to(tl.int32)):
            start = first + tl.where(leg == 2, sure, leg * after)
            end = first + tl.where(leg == 0, after, tl.where(leg == 1, sure, count))
            for token in tl.range(start, end, num_stages=6):
                at = tl.cast(token, tl.int64) * channels
                query, key = tl.load(queries + at), tl.load(queries + at + key_heads * HEAD_DIM)
                value = tl.load(values + at)
                pair = tl.load(factors + (token * value_heads + head) * 2 + tl.arange(0, 2))
                decay, rate = tl.split(pair)
                # The output is taken from the old state, so that no sum waits for another.
                change = rate * tl.fma(_dot(state, key), -decay, value)
                out = change * _dot(query, key) + decay * _dot(state, query)
                state = tl.fma(change, key, state * decay)
                tl.store(values + at, out)
            slot = tl.load(span + tl.where(leg == 0, CHECKPOINT, TARGET))
            tl.store(cells + slot.to(tl.int64) * slot_size, state, leg < 2)


def _twin(
    mixed: Tensor, factors: Tensor, states: Tensor, side_table: Tensor, table: Tensor
) -> None:
    count, value_heads = table.numpy()[0], factors.shape[1]
    key_heads = (mixed.shape[1] - value_heads) // 2
    pairs = mixed[:count, : 2 * key_heads].repeat_interleave(value_heads // key_heads, 1)
    queries, keys = (part.unbind() for part in pairs[:, :, None].chunk(2, 1))
    values = mixed[:count, 2 * key_heads :, None].unbind()
    decays, rates = (part.unbind() for part in factors[:count, :, None].chunk(2, 3))
    for span in read_spans(table, side_table):
        start = torch.zeros_like(states[0]) if span.source is None else states[span.source]
        state, done = torch.cat(start.unbind()), span.tokens.start
        for slot, after in [*span.stops, (None, span.tokens.stop - done)]:
            for token in range(done, done := span.tokens.start + after):
                state *= decays[token]
                change = torch.baddbmm(values[token], keys[token], state.mT, alpha=-1)
                state.addcmul_(change.mul_(rates[token]).mT, keys[token])
                values[token].copy_(queries[token] @ state.mT)
            if slot is not None:
                states[slot] = state.view(start.shape)


@operation(_twin)
def delta_rule(
    mixed: Tensor, factors: Tensor, states: Tensor, side_table: Tensor, table: Tensor
) -> None:
    """Takes what `convolve` gives, and replaces the values in `mixed` with the outputs.
    states: float32 [slots, parts, heads of a part, head_dim of values, head_dim of keys].
    The value heads are in one part or two. Slots and parts may lie apart."""
    tokens, heads, head_dim = mixed.shape
    value_heads, rows = factors.shape[1], tuning().state_rows
    launch(
        _delta_rule, (value_heads * head_dim // rows, min(tokens, _MOST_SPANS_AT_ONCE)),
        mixed, factors, states[:, 0], states[:, -1], side_table, table,
        side_table.shape[1], (heads - value_heads) // 2, value_heads, states.shape[2],
        states.stride(0), HEAD_DIM=head_dim, ROWS=rows, num_warps=1,
    )  # fmt: skip
