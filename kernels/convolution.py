"""All of a Gated DeltaNet layer's work on a token that needs no recurrent state.

Queries, keys and values pass through a causal convolution over four tokens and a SiLU. Queries
and keys are then normalised, and each value head gets its decay and its rate of writing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation
from .recurrent_spans import (
    CHECKPOINT,
    CHECKPOINT_AFTER,
    FIRST_TOKEN,
    GUESSED,
    OF_SPAN,
    OFFSET,
    PIECE_TOKENS,
    PIECE_WORDS,
    SPAN_WORDS,
    TARGET,
    TOKENS,
    find_spans,
    read_spans,
    source_slot,
)

TAPS = 4
EPSILON = tl.constexpr(1e-6)
_MOST_PIECES_AT_ONCE = 256


class Projected(NamedTuple):
    """A layer's two input projections, with their heads in the checkpoint's order."""

    heads: Tensor  # [tokens, 2 * key_heads + 2 * value_heads, head_dim]
    rates: Tensor  # [tokens, 2 * value_heads]
    # int32: where in `heads` each query, key, value and gate head is, in that order.
    head_places: Tensor
    # int32: where in `rates` each value head's rate of writing is, and then its time step.
    rate_places: Tensor


class Filters(NamedTuple):
    """A layer's weights for the convolution and the decay."""

    taps: Tensor  # [channels, 1, TAPS], the oldest token's first
    log_decay: Tensor  # float32 [value_heads]
    step_bias: Tensor  # float32 [value_heads]


@triton.jit
def _input_at(inputs, stride, history, channels, offset, has_state):
    """A span's input at an offset. The three before its start are in its state."""
    own = tl.load(inputs + offset.to(tl.int64) * stride, offset >= 0, 0.0)
    kept = tl.load(history + (offset + 3) * channels, (offset < 0) & has_state, 0.0)
    return tl.where(offset >= 0, own, kept)


@triton.jit
def _last_three(inputs, stride, history, channels, end, has_state):
    return (
        _input_at(inputs, stride, history, channels, end - 3, has_state),
        _input_at(inputs, stride, history, channels, end - 2, has_state),
        _input_at(inputs, stride, history, channels, end - 1, has_state),
    )


@triton.jit
def _keep(histories, slot, slot_size, channels, three):
    for index in tl.static_range(3):
        tl.store(histories + slot.to(tl.int64) * slot_size + index * channels, three[index])


@triton.jit(do_not_specialize=["context", "key_heads", "value_heads"])
def _convolve(
    mixed, factors, heads, rates, head_places, rate_places, taps, log_decay, step_bias,
    histories, side_table, table, context, key_heads, value_heads, slot_size,
    HEAD_DIM: tl.constexpr, PIECE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    all_spans, _, pieces, piece_count = find_spans(table)
    head, columns = tl.program_id(0), tl.arange(0, HEAD_DIM)
    channel, value_head = head * HEAD_DIM + columns, head - 2 * key_heads
    channels = (2 * key_heads + value_heads) * HEAD_DIM
    stride = channels + value_heads * HEAD_DIM
    for index in range(tl.program_id(1), piece_count, tl.num_programs(1)):
        piece = pieces + index * PIECE_WORDS
        span = all_spans + tl.load(piece + OF_SPAN) * SPAN_WORDS
        first, count = tl.load(span + FIRST_TOKEN).to(tl.int64), tl.load(span + TOKENS)
        start, source = tl.load(piece + OFFSET), source_slot(span, side_table, context)
        end = tl.minimum(start + PIECE, count)
        inputs = heads + first * stride + tl.load(head_places + head) * HEAD_DIM + columns
        history = histories + source.to(tl.int64) * slot_size + channel
        oldest, older, old = _last_three(inputs, stride, history, channels, start, source >= 0)

        # Only a span's first piece reads its state, so that piece saves the next one too.
        if start == 0:
            after = tl.load(span + CHECKPOINT_AFTER)
            if after > 0:
                three = _last_three(inputs, stride, history, channels, after, source >= 0)
                _keep(histories + channel, tl.load(span + CHECKPOINT), slot_size, channels, three)
            sure = count - tl.load(span + GUESSED)
            three = _last_three(inputs, stride, history, channels, sure, source >= 0)
            tl.debug_barrier()
            _keep(histories + channel, tl.load(span + TARGET), slot_size, channels, three)

        weights = [tl.load(taps + channel * 4 + tap).to(tl.float32) for tap in (0, 1, 2, 3)]
        for offset in range(start, end):
            new = tl.load(inputs + tl.cast(offset, tl.int64) * stride)
            total = tl.fma(older.to(tl.float32), weights[1], oldest.to(tl.float32) * weights[0])
            total = tl.fma(old.to(tl.float32), weights[2], total)
            total = tl.fma(new.to(tl.float32), weights[3], total)
            total *= tl.sigmoid(total)
            if value_head < 0:
                length = tl.sum(total * total) + EPSILON
                total *= tl.rsqrt(tl.where(head < key_heads, length * HEAD_DIM, length))
            tl.store(mixed + (first + offset) * channels + channel, total)
            oldest, older, old = older, old, new

        if value_head >= 0:
            token = first + start + tl.arange(0, PIECE)
            live, own_rates = token < first + end, rates + token * 2 * value_heads
            writing = tl.load(own_rates + tl.load(rate_places + value_head), live, 0.0)
            step = tl.load(own_rates + tl.load(rate_places + value_heads + value_head), live, 0.0)
            step = step.to(tl.float32) + tl.load(step_bias + value_head)
            step = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
            target = factors + (token * value_heads + value_head) * 2
            tl.store(target, tl.exp(-tl.exp(tl.load(log_decay + value_head)) * step), live)
            tl.store(target + 1, tl.sigmoid(writing.to(tl.float32)), live)


def _twin(
    mixed: Tensor,
    factors: Tensor,
    projected: Projected,
    filters: Filters,
    histories: Tensor,
    side_table: Tensor,
    table: Tensor,
) -> None:
    count, (_, heads, head_dim) = table.numpy()[0], mixed.shape
    inputs = projected.heads[:count, projected.head_places[:heads]].flatten(1)
    windows = inputs.new_empty(TAPS, *inputs.shape)
    for span in read_spans(table, side_table):
        history = torch.zeros_like(histories[0]) if span.source is None else histories[span.source]
        joined = torch.cat([history, inputs[span.tokens]])
        windows[:, span.tokens] = joined.unfold(0, TAPS, 1).permute(2, 0, 1)
        for slot, after in span.stops:
            histories[slot] = joined[after : after + TAPS - 1]
    totals = (windows * filters.taps.permute(2, 1, 0).float().contiguous()).sum(0)
    mixed[:count] = torch.nn.functional.silu(totals).unflatten(1, (heads, head_dim))
    normed = mixed[:count, : heads - factors.shape[1]]
    normed *= (normed.square().sum(2, keepdim=True) + EPSILON.value).rsqrt()
    normed[:, : normed.shape[1] // 2] *= head_dim**-0.5

    writing, step = projected.rates[:count, projected.rate_places].float().chunk(2, 1)
    step = torch.nn.functional.softplus(step + filters.step_bias)
    factors[:count] = torch.stack([(-filters.log_decay.exp() * step).exp(), writing.sigmoid()], 2)


@operation(_twin)
def convolve(
    mixed: Tensor,
    factors: Tensor,
    projected: Projected,
    filters: Filters,
    histories: Tensor,
    side_table: Tensor,
    table: Tensor,
) -> None:
    """Fills `mixed` and `factors` for the delta rule, and moves the histories on.
    mixed: float32 [tokens, 2 * key_heads + value_heads, head_dim]: queries, keys, values.
    factors: float32 [tokens, value_heads, 2]: the decay and the rate of writing.
    histories: [slots, TAPS - 1, channels]: a state's last inputs. Slots may lie apart."""
    tokens, heads, head_dim = mixed.shape
    value_heads = factors.shape[1]
    launch(
        _convolve, (heads, min(tokens, _MOST_PIECES_AT_ONCE)), mixed, factors, *projected, *filters,
        histories, side_table, table, side_table.shape[1], (heads - value_heads) // 2, value_heads,
        histories.stride(0), HEAD_DIM=head_dim, PIECE=PIECE_TOKENS, num_warps=1,
    )  # fmt: skip
