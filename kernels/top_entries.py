"""Each lane's k best values, in index order: top logprobs, a beam's candidates, a group's best."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from prong.kernels.cutoff import BLOCK, INF, WARPS, best_indexes, find_cutoff, is_cut, read
from prong.kernels.launch import await_inputs, launch, operation
from prong.kernels.tables import (
    ENTRY,
    ENTRY_WORDS,
    LANE,
    SECOND_AT,
    SECOND_COUNT,
    float_bits,
    load_float,
    mask_members,
    offsets,
    second_records,
    words,
)

SOURCE_AT, LENGTH, K, ENTRIES_AT, MASK_AT, EXCLUDED_BIT, LOGITS_AT, LANE_BEAM, OFFSET = offsets(
    LANE, "source_at", "length", "k", "entries_at", "mask_at", "excluded_bit", "logits_at", "beam",
    "offset",
)  # fmt: skip
SCORE, TOKEN, LOGIT, BEAM = offsets(ENTRY, "score", "token", "logit", "beam")
LANE_WORDS = tl.constexpr(words(LANE))


@triton.jit
def _write(entry, score, token, logit, beam, wanted):
    tl.store(entry + SCORE, float_bits(score), wanted)
    tl.store(entry + TOKEN, token, wanted)
    tl.store(entry + LOGIT, logit, wanted)
    tl.store(entry + BEAM, beam, wanted)


@triton.jit
def _top_entries(entries, source, table, OF_ENTRIES: tl.constexpr, EARLY: tl.constexpr):
    await_inputs(EARLY)
    STRIDE: tl.constexpr = ENTRY_WORDS if OF_ENTRIES else 1
    MASKED: tl.constexpr = not OF_ENTRIES
    for number in range(tl.program_id(0), tl.load(table + SECOND_COUNT), tl.num_programs(0)):
        lane = table + tl.load(table + SECOND_AT) + number * LANE_WORDS
        first = tl.load(lane + SOURCE_AT) * STRIDE
        length, k = tl.load(lane + LENGTH), tl.load(lane + K)
        run = (source + first, length, table, tl.load(lane + MASK_AT), tl.load(lane + EXCLUDED_BIT))
        cutoff, last = find_cutoff(run, k.to(tl.float32), 1.0, False, STRIDE, MASKED)

        target = entries + tl.load(lane + ENTRIES_AT) * ENTRY_WORDS
        written = tl.zeros((), tl.int32)
        for start in range(0, length, BLOCK):
            index = start + tl.arange(0, BLOCK)
            values = read(run, index, STRIDE, MASKED)
            kept = (values > -INF) & ~is_cut(values, index, cutoff, last)
            found = tl.sum(kept.to(tl.int32))
            if found > 0:
                place = written + tl.cumsum(kept.to(tl.int32), 0) - 1
                kept &= place < k
                if OF_ENTRIES:
                    original = entries + first + index * ENTRY_WORDS
                    token, beam = tl.load(original + TOKEN, kept), tl.load(original + BEAM, kept)
                    logit = tl.load(original + LOGIT, kept)
                else:
                    token, beam = index, tl.zeros_like(index) + tl.load(lane + LANE_BEAM)
                    logit = float_bits(tl.load(source + tl.load(lane + LOGITS_AT) + index, kept))
                score = values + load_float(lane + OFFSET)
                _write(target + place * ENTRY_WORDS, score, token, logit, beam, kept)
                written += found
        for start in range(written, k, BLOCK):
            spare = start + tl.arange(0, BLOCK)
            _write(target + spare * ENTRY_WORDS, tl.full((), -INF, tl.float32), 0, 0, 0, spare < k)


def _twin(entries: Tensor, logits: Tensor | None, table: Tensor, lanes: int) -> None:
    records = entries.numpy().view(ENTRY)[:, 0]
    for lane in second_records(table, LANE):
        run = slice(lane["source_at"], lane["source_at"] + lane["length"])
        values = torch.tensor(records["score"][run]) if logits is None else logits.view(-1)[run]
        if lane["mask_at"]:
            members = mask_members(table, lane["mask_at"], len(values))
            values = values.masked_fill(torch.from_numpy(members == lane["excluded_bit"]), -np.inf)
        kept = best_indexes(values, int(lane["k"])).numpy()
        target = records[lane["entries_at"] :][: lane["k"]]
        target[len(kept) :] = (-np.inf, 0, 0, 0)
        found = target[: len(kept)]
        if logits is None:
            found[:] = records[run][kept]
        else:
            found["token"], found["beam"] = kept, lane["beam"]
            found["logit"] = logits.view(-1).numpy()[lane["logits_at"] + kept]
        found["score"] = values.numpy()[kept] + lane["offset"]


@operation(_twin)
def top_entries(entries: Tensor, logits: Tensor | None, table: Tensor, lanes: int) -> None:
    """Writes each lane's best entries. The lanes read `logits`, or with None the scores of other
    entries. Where a lane has fewer than k values above -inf, the rest of its entries score -inf.
    `lanes` only sizes the grid."""
    source = entries.view(torch.float32) if logits is None else logits
    launch(
        _top_entries, (lanes,), entries, source, table, OF_ENTRIES=logits is None, num_warps=WARPS
    )
