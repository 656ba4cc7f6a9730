"""The real worker or server, with stand-ins for the kernels, so that only the host's work is left.

python -m benchmarks.host_only [serve]

A forward pass is a short sleep. Tokens are arbitrary, but keep to their masks. The stand-ins are
mostly plain Python, since each large numpy call gives up the GIL, and leave the logits and the
cache untouched, so that those never become resident.
"""

import math
import os
import pkgutil
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from benchmarks.limits import SHARED_STEP
from prong import cli
from prong.kernels import tables
from prong.kernels.tables import DRAW, ENTRY, NO_TOKEN, OUTCOME, TOKEN

_FORWARD_S = 0.002
_NORMALISER = 0.123456789
# Here and in `_PATCHES`, a second name is what earlier commits called the same thing.
_TOP_K_REQUEST = vars(tables).get("TOP_K_REQUEST") or vars(tables)["LANE"]
_ENTRY = struct.Struct("fifi")
_NO_ENTRY = _ENTRY.pack(-math.inf, 0, 0, 0)

# Where a draw's mask is, where a request's is, and the bit that the request leaves out. 0: none.
_Masks = tuple[int, int, int]


class _Allowed:
    """The tokens that each combination of a table's masks leaves."""

    def __init__(self, table: Tensor, vocab: int, combinations: Iterable[_Masks]) -> None:
        self._vocab, self._width = vocab, -(-vocab // 32)
        distinct = [each for each in dict.fromkeys(combinations) if any(each)]
        self._starts = {each: row * self._width for row, each in enumerate(distinct)}
        if distinct:
            own, requests, excluded = np.array(distinct, np.int32).T
            masks = sliding_window_view(table.numpy(), self._width)
            words, others = masks[own], masks[requests] ^ -excluded[:, None]
            words[own == 0], others[requests == 0] = -1, -1
            words &= others
            self._words, self._filled = words.ravel().data, (words != 0).tobytes()

    def tokens(self, masks: _Masks, seed: int) -> Iterator[int]:
        """All of them, from a place that the seed chooses."""
        first = seed % self._vocab
        if (start := self._starts.get(masks)) is None:
            yield from chain(range(first, self._vocab), range(first))
            return
        middle = start + first // 32
        for at, end in ((middle, start + self._width), (start, middle)):
            while (at := self._filled.find(1, at, end)) >= 0:
                word, base = self._words[at], (at - start) * 32
                for bit in range(first, first + 32):
                    if word >> bit % 32 & 1 and base + bit % 32 < self._vocab:
                        yield base + bit % 32
                at += 1


def _logit(seed: int) -> float:
    return -(seed % 10007) / 1237


def _draws(table: Tensor) -> list[tuple[int, int, int]]:
    """Each draw's target, the place of its mask, and a seed."""
    draws = tables.main_records(table, DRAW)[["target", "mask_at", "key_low", "length"]]
    return [(target, mask_at, hash(tuple(key))) for target, mask_at, *key in draws.tolist()]


def _gumbel_sample(outcomes: Tensor, *buffers: Tensor) -> None:
    *_, logits, _sums, table = buffers
    draws, results = _draws(table), []
    allowed = _Allowed(table, logits.shape[1], ((mask_at, 0, 0) for _, mask_at, _ in draws))
    for target, mask_at, seed in draws:
        token = target if target >= 0 else next(allowed.tokens((mask_at, 0, 0), seed), NO_TOKEN)
        results.append((token, _logit(seed), _NORMALISER))
    outcomes.numpy().view(OUTCOME)[: len(draws), 0] = results


@cache
def _resident(entries: Tensor) -> memoryview:
    """Written once at the start, since on a GPU these are not the host's memory."""
    return entries.zero_().numpy().data.cast("B")


@cache
def _every_token(vocab: int) -> bytes:
    logits = map(_logit, range(0, 7919 * vocab, 7919))
    return b"".join(_ENTRY.pack(logit, token, logit, -1) for token, logit in enumerate(logits))


def _top_entries(entries: Tensor, logits: Tensor | None, *others: object) -> None:
    *_, table = (each for each in others if isinstance(each, Tensor))
    written, size = _resident(entries), _ENTRY.size
    requests = tables.second_records(table, _TOP_K_REQUEST).tolist()
    if not requests:
        return None
    if logits is None:
        return _select(entries.numpy().view(ENTRY)[:, 0], requests)
    vocab, draws = logits.shape[1], _draws(table)
    every_token = _every_token(vocab)
    combinations = [(draws[request[6] // vocab][1], request[4], request[5]) for request in requests]
    allowed = _Allowed(table, vocab, combinations)
    for (_, _, k, at, _, _, logits_at, beam, offset), masks in zip(
        requests, combinations, strict=True
    ):
        seed = draws[logits_at // vocab][2] + at
        if beam < 0:
            first = seed % (vocab - k)
            found = every_token[first * size : (first + k) * size]
        else:
            # Enough to fill the width, and not its square.
            tokens = islice(allowed.tokens(masks, seed), max(k >> beam, min(k, 2)))
            scored = ((token, _logit(seed + 7919 * token)) for token in tokens)
            found = b"".join(_ENTRY.pack(offset + x, token, x, beam) for token, x in scored)
        written[at * size : (at + k) * size] = found + _NO_ENTRY * (k - len(found) // size)


def _select(entries: tables.Records, requests: list[Any]) -> None:
    for source_at, length, k, at, *_ in requests:
        source = entries[source_at : source_at + length]
        listed = source[source["score"] > -np.inf]
        best = listed[np.sort(np.argsort(-listed["score"], kind="stable")[:k])]
        entries[at : at + len(best)] = best
        entries[at + len(best) : at + k] = (-np.inf, 0, 0, 0)


class _Forward:
    """Also logs when steps come to be shared, which tells a job that ran from a refused one."""

    _was_shared = False

    def __call__(self, table: Tensor, *_: object) -> None:
        rows = tables.main_records(table, TOKEN)["row"]
        is_shared = len(rows) > 1 and rows[0] != rows[-1]
        if is_shared and not self._was_shared:
            print(SHARED_STEP, flush=True)
        self._was_shared = is_shared
        time.sleep(_FORWARD_S)


def _skip(*_: object) -> None:
    pass


_PATCHES: dict[str, dict[str, Callable[..., None]]] = {
    "prong.engine.models.decoder:Decoder": {"forward": _Forward(), "score": _skip},
    "prong.engine.sampling.sampler": {
        "gumbel_sample pick": _gumbel_sample,
        "top_entries": _top_entries,
        **dict.fromkeys(["sum_chunks", "apply_penalties process"], _skip),
        **dict.fromkeys(["truncate", "follow_beams"], _skip),
    },
    # It fills the table of slots, which only kernels read.
    "torch:Tensor": {"index_copy_": _skip},
}


class StandIns:
    """Puts the stand-ins in the kernels' places, and keeps count of the CPU time that they take.

    That includes the Python around them wherever a GPU would replay a graph in its place.
    """

    def __init__(self) -> None:
        self._seconds, self._is_counting = 0.0, False
        os.environ["DEVICE"] = "cpu"
        for place, stand_ins in _PATCHES.items():
            owner = pkgutil.resolve_name(place)
            for names, stand_in in stand_ins.items():
                [name] = (each for each in names.split() if hasattr(owner, each))
                setattr(owner, name, _skip if stand_in is _skip else partial(self._run, stand_in))
        graphs = pkgutil.resolve_name("prong.engine.device.graphs:Graphs")
        graphs.run = lambda _graphs, _key, work: self._run(work)

    def host_seconds(self) -> float:
        """The CPU time of the whole process so far, less the stand-ins'."""
        return time.process_time() - self._seconds

    def _run(self, work: Callable[..., None], *arguments: object) -> None:
        if self._is_counting:
            return work(*arguments)
        began, self._is_counting = time.thread_time(), True
        work(*arguments)
        self._seconds, self._is_counting = self._seconds + time.thread_time() - began, False


if __name__ == "__main__":
    StandIns()
    cli.main()
