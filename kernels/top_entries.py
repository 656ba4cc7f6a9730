"""The k best of runs of values, in index order: top logprobs, and beams' candidates."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .cutoff import BLOCK, INF, WARPS, best_indexes, find_cutoff, is_cut, read
from .launch import await_inputs, launch, operation
from .tables import (
    ENTRY,
    ENTRY_WORDS,
    SECOND_AT,
    SECOND_COUNT,
    TOP_K_REQUEST,
    float_bits,
    load_float,
    mask_members,
    offsets,
    second_records,
    words,
)

SOURCE_AT, LENGTH, K, ENTRIES_AT, MASK_AT, EXCLUDED_BIT, LOGITS_AT, REQUEST_BEAM, OFFSET = offsets(
    TOP_K_REQUEST, "source_at", "length", "k", "entries_at", "mask_at", "excluded_bit",
    "logits_at", "beam", "offset",
)  # fmt: skip
SCORE, TOKEN, LOGIT, BEAM = offsets(ENTRY, "score", "token", "logit", "beam")
REQUEST_WORDS = tl.constexpr(words(TOP_K_REQUEST))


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
        request = table + tl.load(table + SECOND_AT) + number * REQUEST_WORDS
        first = tl.load(request + SOURCE_AT) * STRIDE
        length, k = tl.load(request + LENGTH), tl.load(request + K)
        run = (
            source + first,
            length,
            table,
            tl.load(request + MASK_AT),
            tl.load(request + EXCLUDED_BIT),
        )
        cutoff, last = find_cutoff(run, k.to(tl.float32), 1.0, False, STRIDE, MASKED)

        target = entries + tl.load(request + ENTRIES_AT) * ENTRY_WORDS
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
                    token, beam = index, tl.zeros_like(index) + tl.load(request + REQUEST_BEAM)
                    logit = float_bits(tl.load(source + tl.load(request + LOGITS_AT) + index, kept))
                score = values + load_float(request + OFFSET)
                _write(target + place * ENTRY_WORDS, score, token, logit, beam, kept)
                written += found
        for start in range(written, k, BLOCK):
            spare = start + tl.arange(0, BLOCK)
            _write(target + spare * ENTRY_WORDS, tl.full((), -INF, tl.float32), 0, 0, 0, spare < k)


def _twin(entries: Tensor, logits: Tensor | None, table: Tensor, requests: int) -> None:
    records = entries.numpy().view(ENTRY)[:, 0]
    for request in second_records(table, TOP_K_REQUEST):
        run = slice(request["source_at"], request["source_at"] + request["length"])
        values = torch.tensor(records["score"][run]) if logits is None else logits.view(-1)[run]
        if request["mask_at"]:
            members = mask_members(table, request["mask_at"], len(values))
            values = values.masked_fill(
                torch.from_numpy(members == request["excluded_bit"]), -np.inf
            )
        kept = best_indexes(values, int(request["k"])).numpy()
        target = records[request["entries_at"] :][: request["k"]]
        target[len(kept) :] = (-np.inf, 0, 0, 0)
        found = target[: len(kept)]
        if logits is None:
            found[:] = records[run][kept]
        else:
            found["token"], found["beam"] = kept, request["beam"]
            found["logit"] = logits.view(-1).numpy()[request["logits_at"] + kept]
        found["score"] = values.numpy()[kept] + request["offset"]


@operation(_twin)
def top_entries(entries: Tensor, logits: Tensor | None, table: Tensor, requests: int) -> None:
    """Writes each request's best entries, from `logits` or with None from other entries' scores.
    Past the values above -inf, its entries score -inf. `requests` only sizes the grid."""
    source = entries.view(torch.float32) if logits is None else logits
    launch(
        _top_entries, (requests,), entries, source, table,
        OF_ENTRIES=logits is None, num_warps=WARPS,
    )  # fmt: skip
