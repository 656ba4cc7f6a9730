"""Writes images' features over their tokens' hidden states, or adds them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation
from .tables import FEATURE, HEADER, main_records


@triton.jit(do_not_specialize=["adds"])
def _place_features(
    hidden, features, table, width, stride, adds, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    await_inputs(EARLY)
    row = tl.program_id(0)
    if row < tl.load(table):
        source = features + row.to(tl.int64) * stride
        target = hidden + tl.load(table + HEADER + row).to(tl.int64) * width
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < width
            values = tl.load(source + columns, inside).to(tl.float32)
            if adds != 0:
                values += tl.load(target + columns, inside).to(tl.float32)
            tl.store(target + columns, values, inside)


def _twin(hidden: Tensor, features: Tensor, table: Tensor, adds: bool) -> None:
    tokens = torch.tensor(main_records(table, FEATURE)["token"], dtype=torch.int64)
    (hidden.index_add_ if adds else hidden.index_copy_)(0, tokens, features[: len(tokens)])


@operation(_twin)
def place_features(hidden: Tensor, features: Tensor, table: Tensor, adds: bool) -> None:
    """hidden[token] = features[row], or with `adds` their sum, for each row of a table of
    `FEATURE`. Both are [rows, width], and only `hidden` need be contiguous."""
    launch(
        _place_features, (min(len(hidden), len(features)),), hidden, features, table,
        hidden.shape[1], features.stride(0), int(adds), BLOCK=4096,
    )  # fmt: skip
