"""What a drafting head takes in: the model's hidden states, and the tokens that follow them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation
from .norm import load_normalised, normalised, row_configuration
from .tables import DRAWN_POSITIONS, TOKEN, drawn_token, main_records, offsets, token_record

ROW, POSITION = offsets(TOKEN, "row", "position")


class HeadNorms(NamedTuple):
    """The norms on a head's two inputs."""

    embedding_scale: Tensor
    feature_scale: Tensor
    epsilon: float
    offset: float


@triton.jit(do_not_specialize=["normed"])
def _tap(
    out, hidden, scale, table, width, stride, epsilon, normed,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    if tl.program_id(0) < tl.load(table):
        token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
        if normed != 0:
            values = load_normalised(hidden + token * width, scale, columns, width, epsilon, 0.0)
        else:
            values = tl.load(hidden + token * width + columns, columns < width).to(tl.float32)
        tl.store(out + token * stride + columns, values, columns < width)


def _tap_in_torch(
    out: Tensor, hidden: Tensor, scale: Tensor | None, table: Tensor, epsilon: float
) -> None:
    values = hidden[: table.numpy()[0]]
    out[: len(values)] = values if scale is None else normalised(values, scale, epsilon)


@operation(_tap_in_torch)
def tap(out: Tensor, hidden: Tensor, scale: Tensor | None, table: Tensor, epsilon: float) -> None:
    """Copies the hidden states, normalised if there is a scale. `out`'s rows may lie apart."""
    width = hidden.shape[1]
    launch(
        _tap, (len(hidden),), out, hidden, hidden if scale is None else scale, table, width,
        out.stride(0), epsilon, int(scale is not None), **row_configuration(width),
    )  # fmt: skip


@triton.jit(do_not_specialize=["vocab", "is_listed"])
def _join(
    joined, features, embedding, embedding_scale, feature_scale, epsilon, offset,
    following, next_tokens, table, width, vocab, is_listed,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    if tl.program_id(0) < tl.load(table):
        token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
        record = token_record(table, token)
        token_id = tl.load(following + token, is_listed != 0, -1)
        if token_id < 0:
            position = tl.load(record + POSITION) + 1
            token_id = tl.load(drawn_token(next_tokens, tl.load(record + ROW), position))
        # Past the last true token, that place may hold anything.
        source = embedding + tl.minimum(tl.maximum(token_id, 0), vocab - 1).to(tl.int64) * width
        target = joined + token * 2 * width + columns
        values = load_normalised(source, embedding_scale, columns, width, epsilon, offset)
        tl.store(target, values, columns < width)
        source = features + token * width
        values = load_normalised(source, feature_scale, columns, width, epsilon, offset)
        tl.store(target + width, values, columns < width)


def _join_in_torch(
    joined: Tensor,
    features: Tensor,
    embedding: Tensor,
    norms: HeadNorms,
    following: Tensor | None,
    next_tokens: Tensor,
    table: Tensor,
) -> None:
    tokens = main_records(table, TOKEN)
    count, positions = len(tokens), torch.tensor(tokens["position"]) + 1
    ids = next_tokens[torch.tensor(tokens["row"]), positions % DRAWN_POSITIONS]
    if following is not None:
        ids = torch.where(following[:count] < 0, ids, following[:count])
    embedded = embedding[ids.clamp(0, len(embedding) - 1)]
    parts = zip((embedded, features[:count]), norms[:2], strict=True)
    joined[:count] = torch.cat([normalised(*part, *norms[2:]) for part in parts], 1)


@operation(_join_in_torch)
def join(
    joined: Tensor,
    features: Tensor,
    embedding: Tensor,
    norms: HeadNorms,
    following: Tensor | None,
    next_tokens: Tensor,
    table: Tensor,
) -> None:
    """joined = the norm of the next token's embedding, and then the norm of the token's feature.

    `following` lists the next tokens. Without it, or where it is negative, they are the drawn ones.
    """
    vocab, width = embedding.shape
    launch(
        _join, (len(joined),), joined, features, embedding, *norms,
        table if following is None else following, next_tokens, table, width, vocab,
        int(following is not None), **row_configuration(width),
    )  # fmt: skip
