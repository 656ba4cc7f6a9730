"""Starts a step: looks up each token's embedding, and notes where its keys and values will go."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation
from .tables import DRAWN_POSITIONS, TOKEN, drawn_token, main_records, offsets, token_record

ID, ROW, POSITION, SLOT, SIDE_SLOT = offsets(TOKEN, "id", "row", "position", "slot", "side_slot")


@triton.jit(do_not_specialize=["vocab", "context", "has_side"])
def _embed(
    hidden, embedding, table, slot_table, slot_tokens, next_tokens, side_table,
    width, vocab, context, has_side, gain, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token = tl.program_id(0)
    if token < tl.load(table):
        record = token_record(table, token)
        row = tl.load(record + ROW).to(tl.int64)
        token_id, position = tl.load(record + ID), tl.load(record + POSITION)
        if token_id < 0:
            token_id = tl.load(drawn_token(next_tokens, row, position))
        slot = tl.load(record + SLOT)
        place = row * context + position
        tl.store(slot_table + place, slot)
        tl.store(side_table + place, tl.load(record + SIDE_SLOT), has_side != 0)
        tl.store(slot_tokens + slot, token_id)
        # A drafter's vocabulary may have less padding than its model's.
        source = embedding + tl.minimum(token_id, vocab - 1).to(tl.int64) * width
        target = hidden + token.to(tl.int64) * width
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            values = tl.load(source + columns, columns < width).to(tl.float32)
            tl.store(target + columns, values * gain, columns < width)


def _twin(
    hidden: Tensor,
    embedding: Tensor,
    table: Tensor,
    slot_table: Tensor,
    slot_tokens: Tensor,
    next_tokens: Tensor,
    side_table: Tensor | None = None,
    gain: float = 1.0,
) -> None:
    tokens = main_records(table, TOKEN)
    ids, rows, positions, slots = (
        torch.tensor(tokens[name]) for name in ("id", "row", "position", "slot")
    )
    ids = torch.where(ids < 0, next_tokens[rows, positions % DRAWN_POSITIONS], ids)
    slot_table[rows, positions] = slots
    if side_table is not None:
        side_table[rows, positions] = torch.tensor(tokens["side_slot"])
    slot_tokens[slots] = ids
    torch.mul(embedding[ids.clamp(max=len(embedding) - 1)], gain, out=hidden[: len(ids)])


@operation(_twin)
def embed(
    hidden: Tensor,
    embedding: Tensor,
    table: Tensor,
    slot_table: Tensor,
    slot_tokens: Tensor,
    next_tokens: Tensor,
    side_table: Tensor | None = None,
    gain: float = 1.0,
) -> None:
    """hidden = embedding[id] * gain. A negative id stands for what was drawn for its place."""
    launch(
        _embed, (len(hidden),), hidden, embedding, table, slot_table, slot_tokens, next_tokens,
        slot_table if side_table is None else side_table,
        hidden.shape[1], len(embedding), slot_table.shape[1], int(side_table is not None), gain,
        BLOCK=4096,
    )  # fmt: skip
