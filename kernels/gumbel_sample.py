"""Draws a token by Gumbel-max, with noise that is a hash of (choice's key, position, token id).

There is no generator state, so a draw does not depend on any other. Ties go to the lowest id.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .cutoff import INF
from .launch import await_inputs, launch, operation
from .normaliser import CHUNK, MOST_CHUNKS, log_normaliser
from .tables import (
    BROKEN_LOGITS,
    DRAW,
    DRAWN_POSITIONS,
    NO_TOKEN,
    OUTCOME,
    Records,
    draw_record,
    drawn_token,
    float_bits,
    load_float,
    main_records,
    offsets,
    words,
)

ROW, LENGTH, TARGET, KEY_LOW, KEY_HIGH, SCORES_ROW, INVERSE_TEMPERATURE, NOISE = offsets(
    DRAW, "row", "length", "target", "key_low", "key_high", "scores_row", "inverse_temperature",
    "noise",
)  # fmt: skip
TOKEN, LOGIT, NORMALISER = offsets(OUTCOME, "token", "logit", "normaliser")
OUTCOME_WORDS = tl.constexpr(words(OUTCOME))
NOTHING, BROKEN = tl.constexpr(NO_TOKEN), tl.constexpr(BROKEN_LOGITS)
# Multipliers of a 32-bit xorshift-multiply mixer with low bias (Chris Wellons's search).
MIX_FIRST, MIX_SECOND = tl.constexpr(0x7FEB352D), tl.constexpr(0x846CA68B)
BELOW_ONE = tl.constexpr(1 - 2**-24)


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * MIX_FIRST
    bits = (bits ^ (bits >> 15)) * MIX_SECOND
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(record, ids):
    first = _mix(_mix(tl.load(record + LENGTH).to(tl.uint32)) ^ _unsigned(record + KEY_LOW))
    second = _mix(first ^ _unsigned(record + KEY_HIGH))
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) ^ second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, BELOW_ONE)
    # Winners come from the smallest uniforms, where 1 - u would round their digits away.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))


@triton.jit
def _unsigned(pointer):
    return tl.load(pointer).to(tl.uint32, bitcast=True)


@triton.jit
def _best(values, ids):
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, 2**30))


@triton.jit
def _pick_in_chunks(leaders, logits, table, vocab, CHUNK: tl.constexpr, EARLY: tl.constexpr):
    await_inputs(EARLY)
    draw, chunk = tl.program_id(0), tl.program_id(1)
    if draw < tl.load(table):
        record = draw_record(table, draw)
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        values = tl.load(logits + tl.load(record + SCORES_ROW) * vocab + ids, ids < vocab, -INF)
        if load_float(record + NOISE) != 0:
            values = values * load_float(record + INVERSE_TEMPERATURE) + _gumbel(record, ids)
        best, best_id = _best(tl.where(values < INF, values, INF), ids)
        leader = leaders + 2 * (draw * tl.num_programs(1) + chunk)
        tl.store(leader, float_bits(best))
        tl.store(leader + 1, best_id)


@triton.jit(do_not_specialize=["chunks"])
def _gumbel_sample(
    outcomes, next_tokens, leaders, logits, chunk_sums, table, vocab, chunks, EARLY: tl.constexpr
):
    await_inputs(EARLY)
    draw = tl.program_id(0)
    if draw < tl.load(table):
        record = draw_record(table, draw)
        index = tl.arange(0, MOST_CHUNKS)
        leader = leaders + 2 * (draw * chunks + tl.minimum(index, chunks - 1))
        best, token = _best(load_float(leader), tl.load(leader + 1))
        target = tl.load(record + TARGET)
        token = tl.where(target >= 0, target, tl.where(best > -INF, token, NOTHING))
        token = tl.where(best < INF, token, BROKEN)
        usable = tl.maximum(token, 0)
        row, position = tl.load(record + ROW), tl.load(record + LENGTH)
        tl.store(drawn_token(next_tokens, row, position), usable, target < 0)
        outcome = outcomes + draw * OUTCOME_WORDS
        tl.store(outcome + TOKEN, token)
        tl.store(outcome + LOGIT, float_bits(tl.load(logits + draw * vocab + usable)))
        tl.store(outcome + NORMALISER, float_bits(log_normaliser(chunk_sums, draw, chunks)))


def _mix_twin(bits: Records) -> Records:
    bits = (bits ^ (bits >> 16)) * np.uint32(MIX_FIRST.value)
    bits = (bits ^ (bits >> 15)) * np.uint32(MIX_SECOND.value)
    return bits ^ (bits >> 16)


def _gumbel_twin(draw: np.void, vocab: int) -> Tensor:
    keys = np.array(draw[["length", "key_low", "key_high"]].item(), np.int32).view(np.uint32)
    first = _mix_twin(_mix_twin(keys[:1]) ^ keys[1])
    second = _mix_twin(first ^ keys[2])
    bits = _mix_twin(_mix_twin(np.arange(vocab, dtype=np.uint32) ^ first) ^ second)
    uniform = ((torch.from_numpy(bits.astype(np.float32)) + 0.5) / 2**32).clamp(max=BELOW_ONE.value)
    return -torch.log(-torch.log1p(-uniform))


def _twin(
    outcomes: Tensor,
    next_tokens: Tensor,
    leaders: Tensor,
    logits: Tensor,
    chunk_sums: Tensor,
    table: Tensor,
) -> None:
    draws = main_records(table, DRAW)
    results, rows = outcomes.numpy().view(OUTCOME)[: len(draws), 0], logits.numpy()
    results["normaliser"] = chunk_sums[: len(draws)].logsumexp(1).numpy()
    for index, draw in enumerate(draws):
        values = rows[draw["scores_row"]]
        if draw["noise"]:
            values = values * draw["inverse_temperature"] + _gumbel_twin(draw, len(values)).numpy()
        token = int(values.argmax())
        if not values[token] < np.inf:
            token = BROKEN_LOGITS
        elif draw["target"] >= 0:
            token = draw["target"]
        elif values[token] == -np.inf:
            token = NO_TOKEN
        if draw["target"] < 0:
            next_tokens.numpy()[draw["row"], draw["length"] % DRAWN_POSITIONS] = max(token, 0)
        results["token"][index], results["logit"][index] = token, rows[index, max(token, 0)]


@operation(_twin)
def gumbel_sample(
    outcomes: Tensor,
    next_tokens: Tensor,
    leaders: Tensor,
    logits: Tensor,
    chunk_sums: Tensor,
    table: Tensor,
) -> None:
    """Writes each draw's outcome, and a free draw's token to its place in `next_tokens`.

    leaders: int32 [draws, chunks, 2], scratch.
    """
    (draws, chunks), vocab = chunk_sums.shape, logits.shape[1]
    launch(
        _pick_in_chunks, (draws, chunks), leaders, logits, table, vocab, CHUNK=CHUNK, num_warps=8
    )
    launch(
        _gumbel_sample, (draws,), outcomes, next_tokens, leaders, logits, chunk_sums, table, vocab,
        chunks,
    )  # fmt: skip
