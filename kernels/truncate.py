"""min_p, top_k and top_p, in that order: what they drop becomes -inf, in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cutoff import BLOCK, INF, WARPS, best_indexes, extent, find_cutoff, is_cut, read
from .launch import await_inputs, launch, operation
from .tables import DRAW, draw_record, load_float, main_records, offsets

SCORES_ROW, TOP_K, INVERSE_TEMPERATURE, LOG_MIN_P, TOP_P = offsets(
    DRAW, "scores_row", "top_k", "inverse_temperature", "log_min_p", "top_p"
)


@triton.jit
def _drop_below(run, cutoff, last):
    for start in tl.range(0, run[1], BLOCK, num_stages=4):
        ids = start + tl.arange(0, BLOCK)
        dropped = is_cut(read(run, ids, 1, False), ids, cutoff, last)
        tl.store(run[0] + ids, -INF, dropped & (ids < run[1]))
    tl.debug_barrier()


@triton.jit
def _truncate(logits, table, vocab, EARLY: tl.constexpr):
    await_inputs(EARLY)
    draw = tl.program_id(0)
    if draw < tl.load(table):
        record = draw_record(table, draw)
        run = (logits + tl.load(record + SCORES_ROW) * vocab, vocab)
        inverse_temperature = load_float(record + INVERSE_TEMPERATURE)
        log_min_p, top_p = load_float(record + LOG_MIN_P), load_float(record + TOP_P)
        top_k = tl.load(record + TOP_K)
        if log_min_p > -INF:
            _drop_below(run, extent(run, 1, False)[1] + log_min_p / inverse_temperature, vocab)
        if top_k > 0:
            cutoff, last = find_cutoff(
                run, top_k.to(tl.float32), inverse_temperature, False, 1, False
            )
            _drop_below(run, cutoff, last)
        if top_p < 1:
            cutoff, last = find_cutoff(run, top_p, inverse_temperature, True, 1, False)
            _drop_below(run, cutoff, last)


def _twin(logits: Tensor, table: Tensor, draws: int) -> None:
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
def truncate(logits: Tensor, table: Tensor, draws: int) -> None:
    launch(_truncate, (draws,), logits, table, logits.shape[1], num_warps=WARPS)
