"""Gates on the outputs of recurrent heads, of attention heads and of a shared expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .convolution import Projected
from .launch import await_inputs, launch, operation
from .norm import normalised

_HEADS_A_PROGRAM = 8


@triton.jit(do_not_specialize=["mixed_heads", "value_heads"])
def _gated_norm(
    out, mixed, projected, head_places, scale, table, mixed_heads, value_heads, epsilon,
    HEAD_DIM: tl.constexpr, HEADS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token = tl.program_id(0).to(tl.int64)
    if token < tl.load(table):
        head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
        columns, inside = tl.arange(0, HEAD_DIM)[None, :], head < value_heads
        source = (token + 1) * mixed_heads - value_heads + head
        values = tl.load(mixed + source * HEAD_DIM + columns, inside, 0.0)
        place = tl.load(head_places + mixed_heads + head, inside, 0)
        place += token * (mixed_heads + value_heads)
        gate = tl.load(projected + place * HEAD_DIM + columns, inside, 0.0).to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + epsilon)[:, None]
        values *= tl.load(scale + columns) * gate * tl.sigmoid(gate)
        tl.store(out + (token * value_heads + head) * HEAD_DIM + columns, values, inside)


def _gated_norm_twin(
    out: Tensor, mixed: Tensor, projected: Projected, scale: Tensor, table: Tensor, epsilon: float
) -> None:
    count, heads = table.numpy()[0], out.shape[1]
    gates = torch.nn.functional.silu(
        projected.heads[:count, projected.head_places[-heads:]].float()
    )
    out[:count] = normalised(mixed[:count, -heads:], scale, epsilon) * gates


@operation(_gated_norm_twin)
def gated_norm(
    out: Tensor, mixed: Tensor, projected: Projected, scale: Tensor, table: Tensor, epsilon: float
) -> None:
    """Normalises and gates the outputs that `delta_rule` leaves in `mixed`. out: [tokens,
    value_heads, head_dim]."""
    tokens, heads, head_dim = out.shape
    launch(
        _gated_norm, (tokens, triton.cdiv(heads, _HEADS_A_PROGRAM)),
        out, mixed, projected.heads, projected.head_places, scale, table,
        mixed.shape[1], heads, epsilon, HEAD_DIM=head_dim, HEADS=_HEADS_A_PROGRAM,
    )  # fmt: skip


@triton.jit
def _gate_attended(
    attended, gates, table, width, token_stride, head_stride,
    HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token = tl.program_id(0).to(tl.int64)
    if token < tl.load(table):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        at = token * token_stride + columns // HEAD_DIM * head_stride + columns % HEAD_DIM
        gate = tl.sigmoid(tl.load(gates + at, columns < width, 0.0).to(tl.float32))
        target = attended + token * width + columns
        tl.store(target, tl.load(target, columns < width).to(tl.float32) * gate, columns < width)


def _gate_attended_twin(attended: Tensor, gates: Tensor, table: Tensor) -> None:
    count = table.numpy()[0]
    attended[:count] *= gates[:count].float().sigmoid()


@operation(_gate_attended_twin)
def gate_attended(attended: Tensor, gates: Tensor, table: Tensor) -> None:
    """attended *= sigmoid(gates). Both are [tokens, heads, head_dim]; `gates` may be strided."""
    tokens, heads, head_dim = attended.shape
    launch(
        _gate_attended, (tokens, triton.cdiv(heads * head_dim, 1024)), attended, gates, table,
        heads * head_dim, *gates.stride()[:2], HEAD_DIM=head_dim, BLOCK=1024,
    )  # fmt: skip


@triton.jit
def _gate_by_input(
    values, inputs, weight, table, width, depth, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    await_inputs(EARLY)
    token = tl.program_id(0).to(tl.int64)
    if token < tl.load(table):
        columns, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
        for start in range(0, depth, BLOCK):
            at = start + columns
            own = tl.load(inputs + token * depth + at, at < depth, 0.0).to(tl.float32)
            total = tl.fma(own, tl.load(weight + at, at < depth, 0.0).to(tl.float32), total)
        gate = tl.sigmoid(tl.sum(total))
        for start in range(0, width, BLOCK):
            target, inside = values + token * width + start + columns, start + columns < width
            tl.store(target, tl.load(target, inside).to(tl.float32) * gate, inside)


def _gate_by_input_twin(values: Tensor, inputs: Tensor, weight: Tensor, table: Tensor) -> None:
    count = table.numpy()[0]
    values[:count] *= (inputs[:count].float() @ weight.float().T).sigmoid()


@operation(_gate_by_input_twin)
def gate_by_input(values: Tensor, inputs: Tensor, weight: Tensor, table: Tensor) -> None:
    """values *= sigmoid(inputs @ weight.T), for a weight of one row."""
    launch(
        _gate_by_input, (len(values),), values, inputs, weight, table,
        values.shape[1], inputs.shape[1], BLOCK=1024,
    )  # fmt: skip
