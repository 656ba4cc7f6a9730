"""The k best of runs of values, in index order: top logprobs, and beams' candidates."""

import numpy as np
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
    lower_bound,
    narrow,
    read,
)
from .launch import await_inputs, launch, operation
from .mask_groups import GROUP, GROUPS_AT_ONCE, read_groups
from .tables import (
    ENTRY,
    ENTRY_WORDS,
    SECOND_AT,
    SECOND_COUNT,
    TOP_K_REQUEST,
    float_bits,
    load_float,
    mask_bits,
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
def _read_entries(run, index):
    return tl.load(run[0] + index * ENTRY_WORDS, index < run[1], -INF)


@triton.jit
def _listed_ids(run, index):
    group = tl.load(run[2] + index // GROUP, index < run[1], 0)
    return group * GROUP + index % GROUP


@triton.jit
def _read_listed(run, index):
    """This run is (row, length, its groups, vocab, table, mask_at, excluded_bit)."""
    ids = _listed_ids(run, index)
    inside = (index < run[1]) & (ids < run[3])
    values = tl.load(run[0] + ids, inside, -INF)
    return tl.where(mask_bits(run[4], run[5], ids, inside) == run[6], -INF, values)


@triton.jit
def _shortlist(groups, row, vocab, table, request):
    """The run of a row's groups that can hold one of its k best: those with the best maxima."""
    mask_at, excluded_bit = tl.load(request + MASK_AT), tl.load(request + EXCLUDED_BIT)
    count, maxima = tl.cdiv(vocab, GROUP), groups.to(tl.pointer_type(tl.float32))
    for start in range(0, count, GROUPS_AT_ONCE):
        group = start + tl.arange(0, GROUPS_AT_ONCE)
        values, bits = read_groups(row, vocab, table, mask_at, group)
        best = tl.max(tl.where(bits == excluded_bit, -INF, values), 1)
        tl.store(maxima + group, best, group < count)
    tl.debug_barrier()

    least, listed = lower_bound((maxima, count), tl.load(request + K), read), 0
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        kept = (read((maxima, count), index) >= least).to(tl.int32)
        # The list takes the place of maxima that have been read.
        tl.debug_barrier()
        tl.store(groups + listed + tl.cumsum(kept, 0) - 1, index, kept != 0)
        listed += tl.sum(kept)
    tl.debug_barrier()
    return row, listed * GROUP, groups, vocab, table, mask_at, excluded_bit


@triton.jit
def _find_cutoff(run, k, READ: tl.constexpr):
    low, top, count = extent(run, (lower_bound(run, k, READ), INF), READ)
    wanted, last, high = k, run[1], tl.full((), INF, tl.float32)
    while (low < top) & (count > wanted):
        low, pivot, above, _ = narrow(run, low, top, k.to(tl.float32), 1.0, None, READ, UNROLL=1)
        # In the highest band, no pivot is above the cutoff.
        high, wanted = tl.minimum(high, pivot), tl.minimum(wanted, k - above.to(tl.int32))
        low, top, count = extent(run, (low, high), READ)
    if count > wanted:
        last = find_tie(run, low, wanted, READ)
    return low, last


@triton.jit
def _top_entries(
    entries, source, scratch, table, vocab, OF_ENTRIES: tl.constexpr, EARLY: tl.constexpr
):
    await_inputs(EARLY)
    READ: tl.constexpr = _read_entries if OF_ENTRIES else _read_listed
    # Writing more of a shortlist at once, or unrolling its search, would spill registers.
    STEP: tl.constexpr = BLOCK if OF_ENTRIES else BLOCK // 2
    for number in range(tl.program_id(0), tl.load(table + SECOND_COUNT), tl.num_programs(0)):
        request = table + tl.load(table + SECOND_AT) + number * REQUEST_WORDS
        first, k = tl.load(request + SOURCE_AT), tl.load(request + K)
        if OF_ENTRIES:
            run = (source + first * ENTRY_WORDS, tl.load(request + LENGTH))
        else:
            groups = scratch + tl.program_id(0) * tl.cdiv(vocab, GROUP)
            # As a multiple of `vocab`, the row's start is known to be aligned.
            run = _shortlist(groups, source + first // vocab * vocab, vocab, table, request)
        cutoff, last = _find_cutoff(run, k, READ)

        target = entries + tl.load(request + ENTRIES_AT) * ENTRY_WORDS
        start, written = 0, 0
        while (start < run[1]) & (written < k):
            index = start + tl.arange(0, STEP)
            values = READ(run, index)
            kept = (values > -INF) & ~is_cut(values, index, cutoff, last)
            found = tl.sum(kept.to(tl.int32))
            if found > 0:
                place = written + tl.cumsum(kept.to(tl.int32), 0) - 1
                kept &= place < k
                if OF_ENTRIES:
                    original = entries + (first + index) * ENTRY_WORDS
                    token, beam = tl.load(original + TOKEN, kept), tl.load(original + BEAM, kept)
                    logit = tl.load(original + LOGIT, kept)
                else:
                    token, beam = _listed_ids(run, index), tl.load(request + REQUEST_BEAM)
                    logit = float_bits(tl.load(source + tl.load(request + LOGITS_AT) + token, kept))
                score = values + load_float(request + OFFSET)
                _write(target + place * ENTRY_WORDS, score, token, logit, beam, kept)
                written += found
            start += STEP
        for unfilled in range(written, k, STEP):
            spare = unfilled + tl.arange(0, STEP)
            _write(target + spare * ENTRY_WORDS, tl.full((), -INF, tl.float32), 0, 0, 0, spare < k)
        # The next request reuses the scratch.
        tl.debug_barrier()


def _twin(entries: Tensor, logits: Tensor | None, scratch: Tensor, table: Tensor) -> None:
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
def top_entries(entries: Tensor, logits: Tensor | None, scratch: Tensor, table: Tensor) -> None:
    """Writes each request's best entries, from rows of `logits` or with None from other entries'
    scores. Past the values above -inf, its entries score -inf. scratch: int32 [programs, groups].
    """
    source = entries.view(torch.float32) if logits is None else logits
    launch(
        _top_entries, (len(scratch),), entries, source, scratch, table, source.shape[1],
        OF_ENTRIES=logits is None, num_warps=WARPS,
    )  # fmt: skip
