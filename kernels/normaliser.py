"""The log of the sum of a row's exponentials, over fixed chunks of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation

CHUNK = 4096
MOST_CHUNKS = tl.constexpr(128)


@triton.jit
def _sum_chunks(chunk_sums, logits, table, vocab, CHUNK: tl.constexpr, EARLY: tl.constexpr):
    await_inputs(EARLY)
    draw, chunk = tl.program_id(0), tl.program_id(1)
    if draw < tl.load(table):
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        values = tl.load(logits + draw * vocab + ids, ids < vocab, float("-inf"))
        tl.store(chunk_sums + draw * tl.num_programs(1) + chunk, _logsumexp(values))


@triton.jit
def _logsumexp(values):
    peak = tl.max(values)
    return peak + tl.log(tl.sum(tl.exp(values - peak)))


@triton.jit
def log_normaliser(chunk_sums, draw, chunks):
    index = tl.arange(0, MOST_CHUNKS)
    return _logsumexp(tl.load(chunk_sums + draw * chunks + index, index < chunks, float("-inf")))


def _twin(chunk_sums: Tensor, logits: Tensor, table: Tensor) -> None:
    count = table.numpy()[0]
    # Only the total over a row's chunks is ever read.
    chunk_sums[:count] = -torch.inf
    chunk_sums[:count, 0] = logits[:count].logsumexp(1)


@operation(_twin)
def sum_chunks(chunk_sums: Tensor, logits: Tensor, table: Tensor) -> None:
    """Writes each chunk's logsumexp into chunk_sums: [draws, chunks]."""
    launch(
        _sum_chunks, tuple(chunk_sums.shape), chunk_sums, logits, table, logits.shape[1],
        CHUNK=CHUNK, num_warps=8,
    )  # fmt: skip
