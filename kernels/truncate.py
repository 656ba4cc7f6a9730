"""min_p, top_k and top_p, in that order: what they drop becomes -inf, in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cutoff import (
    BLOCK,
    INF,
    WARPS,
    best_indexes,
    extent,
    find_tie,
    is_cut,
    lane_maxima,
    lower_bound,
    narrow,
    read,
    weigh,
)
from .launch import await_inputs, launch, operation
from .tables import DRAW, draw_record, load_float, main_records, offsets

SCORES_ROW, TOP_K, INVERSE_TEMPERATURE, LOG_MIN_P, TOP_P = offsets(
    DRAW, "scores_row", "top_k", "inverse_temperature", "log_min_p", "top_p"
)
# A lane for each thread, and how many of its values a thread reads at once.
LANES, AT_ONCE = tl.constexpr(32 * WARPS), tl.constexpr(8)


@triton.jit
def _gather(spare, run, low, high):
    """Copies a band to `spare`, which may hold the run itself, and returns its length there.

    Each lane closes up its own values, so no thread needs another's count. -inf fills the gaps.
    """
    lanes = tl.arange(0, LANES)
    places = lanes
    for start in range(0, run[1], AT_ONCE * LANES):
        first, left, ahead = run[0] + start + lanes, run[1] - start - lanes, ()
        for step in tl.static_range(AT_ONCE):
            ahead += (tl.load(first + step * LANES, step * LANES < left, -INF),)
        for step in tl.static_range(AT_ONCE):
            inside = (ahead[step] >= low) & (ahead[step] < high)
            tl.store(spare + places, ahead[step], inside)
            places += tl.where(inside, LANES, 0)
    length = tl.minimum(tl.max(places) // LANES * LANES, run[1])
    for start in range(tl.min(places) // LANES * LANES, length, LANES):
        tl.store(spare + start + lanes, -INF, (start + lanes >= places) & (start + lanes < length))
    tl.debug_barrier()
    return length


@triton.jit
def _find_cutoff(row, spare, top_k, top_p, inverse_temperature):
    """The cutoff of `top_k`, or if that is None of `top_p`.

    Each round keeps only the band that holds the cutoff, so the next has less to read.
    """
    values, length, used = row[0], row[1], 0
    if top_k is None:
        low, top, count = extent(row, None, read)
        goal, share, softmax = tl.full((), INF, tl.float32), top_p, (top, inverse_temperature)
        if 2 * count < length:
            values, length = spare, _gather(spare, row, low, INF)
            used = length
    else:
        goal, share, softmax = top_k.to(tl.float32), 1.0, None
        values, length = spare, _gather(spare, row, lower_bound(row, top_k, read), INF)
        used = length
        low, top, count = extent((values, length), None, read)

    while (low < top) & (top < INF):
        low, high, above, goal = narrow((values, length), low, top, goal, share, softmax, read)
        values, length = spare, _gather(spare, (values, length), low, high)
        goal, share, used = goal - above, 1.0, tl.maximum(used, length)
        low, top, count = extent((values, length), None, read)
    for start in range(0, used, BLOCK):
        index = start + tl.arange(0, BLOCK)
        tl.store(spare + index, 0.0, index < used)

    # What is left is `count` equal values.
    wanted, last = tl.ceil(tl.minimum(goal / weigh(low, softmax), share * count)), row[1]
    if wanted < count:
        last = find_tie(row, low, tl.maximum(wanted.to(tl.int32), 1), read)
    return low, last


@triton.jit
def _drop_below(row, cutoff, last):
    for start in range(0, row[1], 4 * BLOCK):
        ids = start + tl.arange(0, 4 * BLOCK)
        values = read(row, ids)
        tl.store(
            row[0] + ids, tl.where(is_cut(values, ids, cutoff, last), -INF, values), ids < row[1]
        )
    tl.debug_barrier()


@triton.jit
def _truncate(logits, zeros, table, vocab, EARLY: tl.constexpr):
    await_inputs(EARLY)
    draw = tl.program_id(0)
    if draw < tl.load(table):
        record = draw_record(table, draw)
        row, spare = (logits + tl.load(record + SCORES_ROW) * vocab, vocab), zeros + draw * vocab
        inverse_temperature = load_float(record + INVERSE_TEMPERATURE)
        log_min_p, top_p = load_float(record + LOG_MIN_P), load_float(record + TOP_P)
        top_k = tl.load(record + TOP_K)
        if log_min_p > -INF:
            peak = tl.max(lane_maxima(row, read))
            _drop_below(row, peak + log_min_p / inverse_temperature, vocab)
        if top_k > 0:
            cutoff, last = _find_cutoff(row, spare, top_k, None, None)
            _drop_below(row, cutoff, last)
        if top_p < 1:
            cutoff, last = _find_cutoff(row, spare, None, top_p, inverse_temperature)
            _drop_below(row, cutoff, last)


def _twin(logits: Tensor, zeros: Tensor, table: Tensor) -> None:
    fields = ["scores_row", "inverse_temperature", "log_min_p", "top_k", "top_p"]
    for row, inverse_temperature, log_min_p, top_k, top_p in main_records(table, DRAW)[
        fields
    ].tolist():
        if not (log_min_p > -torch.inf or top_k or top_p < 1):
            continue
        scores = logits[row]
        peak = scores.max()
        if not peak.isfinite():
            continue
        kept = best_indexes(scores, top_k) if top_k else torch.nonzero(scores > -torch.inf)[:, 0]
        kept = kept[scores[kept] >= peak + log_min_p / inverse_temperature]
        if top_p < 1:
            ranked, order = scores[kept].sort(descending=True, stable=True)
            mass = ((ranked - peak) * inverse_temperature).double().exp().cumsum(0)
            kept = kept[order[: int(torch.searchsorted(mass, top_p * mass[-1])) + 1]]
        survivors = scores[kept]
        scores.fill_(-torch.inf)[kept] = survivors


@operation(_twin)
def truncate(logits: Tensor, zeros: Tensor, table: Tensor) -> None:
    """zeros: int32 [draws, vocab], for scratch. It is left all zeros."""
    launch(
        _truncate, (len(zeros),), logits, zeros.view(torch.float32), table, logits.shape[1],
        num_warps=WARPS,
    )  # fmt: skip
