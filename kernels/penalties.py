"""Masks, biases and penalties, applied to a copy of the logits of the draws that have any.

Penalties are counted afresh from the row's tokens in the cache, so they have no state to fork,
reorder or roll back.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation
from .mask_groups import GROUP, GROUPS_AT_ONCE, group_ids, read_groups
from .normaliser import log_normaliser
from .tables import DRAW, draw_record, load_float, main_records, mask_members, offsets

ROW, LENGTH, PROMPT_LENGTH, SCORES_ROW, MASK_AT, BIAS_AT, BIASES, NORMALISE = offsets(
    DRAW, "row", "length", "prompt_length", "scores_row", "mask_at", "bias_at", "biases",
    "normalise",
)  # fmt: skip
REPETITION, FREQUENCY, PRESENCE = offsets(DRAW, "repetition", "frequency", "presence")
IN_PROMPT = tl.constexpr(1 << 30)


@triton.jit
def _penalise(scores, counts, slots, slot_tokens, record, BLOCK: tl.constexpr):
    repetition = load_float(record + REPETITION)
    frequency, presence = load_float(record + FREQUENCY), load_float(record + PRESENCE)
    length, prompt_length = tl.load(record + LENGTH), tl.load(record + PROMPT_LENGTH)
    start = tl.where((frequency != 0) | (presence != 0), prompt_length, length)
    start = tl.where(repetition != 1, 0, start)
    for collecting in tl.static_range(2):
        tl.debug_barrier()
        for first in range(start, length, BLOCK):
            positions = first + tl.arange(0, BLOCK)
            inside = positions < length
            ids = tl.load(slot_tokens + tl.load(slots + positions, inside, 0), inside, 0)
            if collecting:
                # Of equal ids exactly one gets the count, and `counts` is left all zeros.
                seen = tl.atomic_xchg(counts + ids, tl.zeros_like(ids), inside, sem="relaxed")
                chosen = inside & (seen != 0)
                times = (seen & (IN_PROMPT - 1)).to(tl.float32)
                value = tl.load(scores + ids, chosen, 0.0)
                value = tl.where(value > 0, value / repetition, value * repetition)
                value = value - frequency * times - tl.where(times > 0, presence, 0.0)
                tl.store(scores + ids, value, chosen)
            else:
                in_prompt = positions < prompt_length
                tl.atomic_or(counts + ids, IN_PROMPT, inside & in_prompt, sem="relaxed")
                tl.atomic_add(counts + ids, 1, inside & ~in_prompt, sem="relaxed")


@triton.jit(do_not_specialize=["chunks", "context"])
def _apply_penalties(
    counts, logits, chunk_sums, table, slot_table, slot_tokens, vocab, chunks, context,
    SPARSE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    draw = tl.program_id(0)
    record = draw_record(table, draw)
    scores_row = tl.load(record + SCORES_ROW, draw < tl.load(table), draw)
    if scores_row != draw:
        scores = logits + scores_row * vocab
        shift = tl.where(
            tl.load(record + NORMALISE) != 0, log_normaliser(chunk_sums, draw, chunks), 0.0
        )
        mask_at = tl.load(record + MASK_AT)
        for start in range(0, tl.cdiv(vocab, GROUP), GROUPS_AT_ONCE):
            groups = start + tl.arange(0, GROUPS_AT_ONCE)
            values, bits = read_groups(logits + draw * vocab, vocab, table, mask_at, groups)
            ids = group_ids(groups)
            tl.store(scores + ids, tl.where(bits != 0, values - shift, float("-inf")), ids < vocab)

        tl.debug_barrier()
        pairs, biases = table + tl.load(record + BIAS_AT), tl.load(record + BIASES)
        for first in range(0, biases, SPARSE):
            index = first + tl.arange(0, SPARSE)
            inside = index < biases
            biased = scores + tl.load(pairs + 2 * index, inside, 0)
            bias = tl.load(pairs + 2 * index + 1, inside, 0).to(tl.float32, bitcast=True)
            tl.store(biased, tl.load(biased, inside) + bias, inside)

        slots = slot_table + tl.load(record + ROW).to(tl.int64) * context
        _penalise(scores, counts + draw * vocab, slots, slot_tokens, record, SPARSE)


def _twin(
    counts: Tensor,
    logits: Tensor,
    chunk_sums: Tensor,
    table: Tensor,
    slot_table: Tensor,
    slot_tokens: Tensor,
) -> None:
    for index, draw in enumerate(main_records(table, DRAW)):
        if draw["scores_row"] == index:
            continue
        scores = logits[draw["scores_row"]]
        shift = chunk_sums[index].logsumexp(0) if draw["normalise"] else 0.0
        torch.sub(logits[index], shift, out=scores)
        if draw["mask_at"]:
            allowed = mask_members(table, draw["mask_at"], len(scores))
            scores.masked_fill_(torch.from_numpy(~allowed), -torch.inf)
        if draw["biases"]:
            pairs = table[draw["bias_at"] :][: 2 * draw["biases"]]
            scores[pairs[::2]] += pairs[1::2].view(torch.float32)

        repetition, frequency, presence = draw[["repetition", "frequency", "presence"]].item()
        slots = slot_table[draw["row"], : draw["length"]]
        if repetition != 1:
            seen = slot_tokens[slots].unique()
            values = scores[seen]
            scores[seen] = torch.where(values > 0, values / repetition, values * repetition)
        if frequency or presence:
            said, times = slot_tokens[slots[draw["prompt_length"] :]].unique(return_counts=True)
            scores[said] = scores[said] - frequency * times - presence


@operation(_twin)
def apply_penalties(
    counts: Tensor,
    logits: Tensor,
    chunk_sums: Tensor,
    table: Tensor,
    slot_table: Tensor,
    slot_tokens: Tensor,
) -> None:
    """Writes the processed copies into `logits`. counts: [draws, vocab] of zeros, for scratch."""
    launch(
        _apply_penalties, (len(counts),), counts, logits, chunk_sums, table, slot_table,
        slot_tokens, logits.shape[1], chunk_sums.shape[1], slot_table.shape[1],
        SPARSE=512, num_warps=16,
    )  # fmt: skip
