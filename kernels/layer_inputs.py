"""Per-layer embeddings: each layer gates an input of its own, which comes from the token alone."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import Activation, activate, activate_in_torch
from .launch import await_inputs, launch, operation
from .norm import load_normalised, normalised
from .tables import TOKEN, main_records, offsets, token_record

(SLOT,) = offsets(TOKEN, "slot")
_HALF_POWER = tl.constexpr(math.sqrt(0.5))


@triton.jit(do_not_specialize=["layer", "layers"])
def _gate_layer_input(
    gates, projected, embedding, scale, slot_tokens, table, layer, layers, width, epsilon,
    embedding_gain, slope, bend, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token = tl.program_id(0).to(tl.int64)
    if token < tl.load(table):
        columns = tl.arange(0, BLOCK)
        inside = columns < width
        row = projected + (token * layers + layer) * width
        values = load_normalised(row, scale, columns, width, epsilon, 0.0)
        token_id = tl.load(slot_tokens + tl.load(token_record(table, token) + SLOT)).to(tl.int64)
        own = tl.load(embedding + (token_id * layers + layer) * width + columns, inside)
        values = (values + own.to(tl.float32) * embedding_gain) * _HALF_POWER
        at = gates + token * width + columns
        tl.store(at, activate(tl.load(at, inside).to(tl.float32), slope, bend) * values, inside)


def _twin(
    gates: Tensor,
    projected: Tensor,
    embedding: Tensor,
    scale: Tensor,
    slot_tokens: Tensor,
    table: Tensor,
    layer: int,
    epsilon: float,
    activation: Activation,
) -> None:
    ids = slot_tokens[torch.tensor(main_records(table, TOKEN)["slot"])]
    count, width = len(ids), gates.shape[1]
    own = slice(layer * width, (layer + 1) * width)
    values = normalised(projected[:count, own], scale, epsilon) + embedding[ids, own] * width**0.5
    gates[:count] = activate_in_torch(gates[:count], activation) * values * _HALF_POWER.value


@operation(_twin)
def gate_layer_input(
    gates: Tensor,
    projected: Tensor,
    embedding: Tensor,
    scale: Tensor,
    slot_tokens: Tensor,
    table: Tensor,
    layer: int,
    epsilon: float,
    activation: Activation,
) -> None:
    """gates = activation(gates) * (norm(projected) + embedding[id] * sqrt(width)) / sqrt(2).
    gates: [tokens, width]. A row of `projected` or `embedding` has that width for each layer."""
    tokens, width = gates.shape
    launch(
        _gate_layer_input, (tokens,), gates, projected, embedding, scale, slot_tokens, table,
        layer, projected.shape[1] // width, width, epsilon, width**0.5, *activation,
        BLOCK=max(256, triton.next_power_of_2(width)), num_warps=1,
    )  # fmt: skip
