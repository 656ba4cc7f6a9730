"""RMS normalisation and its scale in one pass, of every token or of those that draws name."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prong.kernels.launch import await_inputs, launch, operation
from prong.kernels.tables import DRAW, draw_record, main_records, offsets

(HIDDEN,) = offsets(DRAW, "hidden")


@triton.jit(do_not_specialize=["drawn"])
def _rms_norm(
    out, hidden, scale, table, width, epsilon, drawn, offset,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    index = tl.program_id(0)
    if index < tl.load(table):
        source = index
        if drawn != 0:
            source = tl.load(draw_record(table, index) + HIDDEN)
        columns = tl.arange(0, BLOCK)
        inside = columns < width
        values = tl.load(hidden + source.to(tl.int64) * width + columns, inside, 0.0).to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values) / width + epsilon)
        values *= tl.load(scale + columns, inside).to(tl.float32) + offset
        tl.store(out + index.to(tl.int64) * width + columns, values, inside)


def normalised(values: Tensor, scale: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    factors = scale.float() + offset if offset else scale.float()
    return torch.rms_norm(values.float(), scale.shape, factors, epsilon)


def _twin(
    out: Tensor,
    hidden: Tensor,
    scale: Tensor,
    table: Tensor,
    epsilon: float,
    drawn: bool = False,
    offset: float = 0.0,
) -> None:
    rows = main_records(table, DRAW)["hidden"].tolist() if drawn else slice(table.numpy()[0])
    values = hidden[rows]
    out[: len(values)] = normalised(values, scale, epsilon, offset)


@operation(_twin)
def rms_norm(
    out: Tensor,
    hidden: Tensor,
    scale: Tensor,
    table: Tensor,
    epsilon: float,
    drawn: bool = False,
    offset: float = 0.0,
) -> None:
    """`offset` is added to the scale in float32, where a small scale keeps its bits."""
    width = hidden.shape[1]
    # One configuration for a width, so that the sum has one order.
    block = max(1024, triton.next_power_of_2(width))
    launch(
        _rms_norm, (len(out),), out, hidden, scale, table, width, epsilon, int(drawn), offset,
        BLOCK=block, num_warps=min(block // 256, 16),
    )  # fmt: skip
