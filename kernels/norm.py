"""RMS normalisation and its scale in one pass, of every token or of those that draws name."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import fp8
from .launch import await_inputs, launch, operation
from .operands import Staging
from .tables import DRAW, draw_record, main_records, offsets

(HIDDEN,) = offsets(DRAW, "hidden")


@triton.jit
def load_factors(scale, columns, width, offset):
    return tl.load(scale + columns, columns < width, 0.0).to(tl.float32) + offset


@triton.jit
def _unit(values, width, epsilon):
    values = values.to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) / width + epsilon)


@triton.jit
def load_normalised(row, scale, columns, width, epsilon, offset):
    values = tl.load(row + columns, columns < width, 0.0)
    return _unit(values, width, epsilon) * load_factors(scale, columns, width, offset)


@triton.jit
def store_normalised(values, factors, index, columns, width, epsilon, out, codes, scales, rounds):
    """Writes a row of `out`. The last three arguments come from `rounding`."""
    values = (_unit(values, width, epsilon) * factors).to(out.dtype.element_ty)
    first = index.to(tl.int64) * width
    tl.store(out + first + columns, values, columns < width)
    if rounds != 0:
        stored = values.to(tl.float32)
        scale = fp8.scale_for(tl.max(tl.abs(stored)))
        tl.store(codes + first + columns, fp8.encode(stored, scale), columns < width)
        tl.store(scales + index, scale)


def rounding(staging: Staging | None, table: Tensor) -> tuple[Tensor, Tensor, int]:
    """Where a norm also writes its result in FP8, and whether it does."""
    if staging is None:
        return table.view(torch.uint8), table.view(torch.float32), 0
    return staging.values, staging.scales, 1


@triton.jit(do_not_specialize=["drawn", "rounds"])
def _rms_norm(
    out, hidden, scale, table, width, epsilon, drawn, offset, codes, scales, rounds,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    index, columns = tl.program_id(0), tl.arange(0, BLOCK)
    if index < tl.load(table):
        source = index
        if drawn != 0:
            source = tl.load(draw_record(table, index) + HIDDEN)
        factors = load_factors(scale, columns, width, offset)
        await_inputs(EARLY)
        values = tl.load(hidden + source.to(tl.int64) * width + columns, columns < width, 0.0)
        store_normalised(
            values, factors, index, columns, width, epsilon, out, codes, scales, rounds
        )
    else:
        await_inputs(EARLY)


@triton.jit(do_not_specialize=["scaled"])
def _add_normed(
    hidden, branch, scale, scalar, table, width, epsilon, offset, scaled,
    BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    if tl.program_id(0) < tl.load(table):
        columns, first = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * width
        values = tl.load(hidden + first + columns, columns < width).to(tl.float32)
        values += load_normalised(branch + first, scale, columns, width, epsilon, offset)
        values *= tl.load(scalar, scaled != 0, 1.0).to(tl.float32)
        tl.store(hidden + first + columns, values, columns < width)


def row_configuration(width: int) -> dict[str, int]:
    """The block and warps for a width: always the same, so that the sum has one order."""
    block = max(1024, triton.next_power_of_2(width))
    return {"BLOCK": block, "num_warps": min(block // 256, 16)}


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
    staging: Staging | None = None,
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
    staging: Staging | None = None,
) -> None:
    """out = norm(hidden) * (scale + offset), in float32. With `drawn`, for the draws' tokens.
    With `staging`, which comes from `filled_by_norm`, it also rounds `out` into that."""
    width = hidden.shape[1]
    launch(
        _rms_norm, (len(out),), out, hidden, scale, table, width, epsilon, int(drawn), offset,
        *rounding(staging, table), **row_configuration(width),
    )  # fmt: skip


def _add_in_torch(
    hidden: Tensor,
    branch: Tensor,
    scale: Tensor,
    table: Tensor,
    epsilon: float,
    offset: float,
    scalar: Tensor | None = None,
) -> None:
    count = table.numpy()[0]
    total = hidden[:count] + normalised(branch[:count], scale, epsilon, offset)
    hidden[:count] = total if scalar is None else total * scalar


@operation(_add_in_torch)
def add_normed(
    hidden: Tensor,
    branch: Tensor,
    scale: Tensor,
    table: Tensor,
    epsilon: float,
    offset: float,
    scalar: Tensor | None = None,
) -> None:
    """hidden = (hidden + norm(branch)) * scalar."""
    width = hidden.shape[1]
    launch(
        _add_normed, (len(hidden),), hidden, branch, scale, scale if scalar is None else scalar,
        table, width, epsilon, offset, int(scalar is not None), **row_configuration(width),
    )  # fmt: skip
