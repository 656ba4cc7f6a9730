"""Starts a step: looks up each token's embedding, and notes where its keys and values will go."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prong.kernels.launch import await_inputs, launch, operation
from prong.kernels.tables import TOKEN, main_records, offsets, token_record

ID, ROW, POSITION, SLOT = offsets(TOKEN, "id", "row", "position", "slot")


@triton.jit(do_not_specialize=["context"])
def _embed(
    hidden, embedding, table, slot_table, slot_tokens, next_tokens, width, context,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token = tl.program_id(0)
    if token < tl.load(table):
        record = token_record(table, token)
        row = tl.load(record + ROW).to(tl.int64)
        token_id = tl.load(record + ID)
        if token_id < 0:
            token_id = tl.load(next_tokens + row)
        slot = tl.load(record + SLOT)
        tl.store(slot_table + row * context + tl.load(record + POSITION), slot)
        tl.store(slot_tokens + slot, token_id)
        source = embedding + token_id.to(tl.int64) * width
        target = hidden + token.to(tl.int64) * width
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            tl.store(target + columns, tl.load(source + columns, columns < width), columns < width)


def _twin(
    hidden: Tensor,
    embedding: Tensor,
    table: Tensor,
    slot_table: Tensor,
    slot_tokens: Tensor,
    next_tokens: Tensor,
) -> None:
    tokens = main_records(table, TOKEN)
    ids, rows, positions, slots = (
        torch.tensor(tokens[name]) for name in ("id", "row", "position", "slot")
    )
    ids = torch.where(ids < 0, next_tokens[rows], ids)
    slot_table[rows, positions] = slots
    slot_tokens[slots] = ids
    hidden[: len(ids)] = embedding[ids]


@operation(_twin)
def embed(
    hidden: Tensor,
    embedding: Tensor,
    table: Tensor,
    slot_table: Tensor,
    slot_tokens: Tensor,
    next_tokens: Tensor,
) -> None:
    launch(
        _embed, (len(hidden),), hidden, embedding, table, slot_table, slot_tokens, next_tokens,
        hidden.shape[1], slot_table.shape[1], BLOCK=4096,
    )  # fmt: skip
