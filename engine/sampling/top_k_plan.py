"""Lays out a step's lists of best tokens, and reads them back.

Entries that the host reads come first; beams' candidates that only the device reads are taken
from the far end.
"""

import math
from collections import defaultdict
from itertools import accumulate, count, pairwise

import numpy as np
from numpy.typing import NDArray

from prong.kernels.tables import BEAMS, TOP_K_REQUEST, Records, extra_at, pack

from ..logprobs import ABSENT
from ..plan import BeamDraw, BeamRows, Candidate, Candidates, DrawPlan
from ..request import MAX_CHOICES, MAX_TOP_LOGPROBS
from ..token_mask import TokenMask
from .draw_table import TopKRequests

# How many of the tokens that are wanted of a beam are listed: the likeliest.
MOST_WANTED = 8
# For each unit of width: the best of all, of the furthest stage, and of the others, rounded up.
_SELECTED = 4
_LOGPROB = np.dtype([("token", "<i4"), ("logprob", "<f4")])


def most_entries(draws: int, rows: int) -> int:
    """A beam lists and selects twice: the tokens that carry it on, and those that finish it."""
    a_beam = 2 * (min(rows, MAX_CHOICES) + _SELECTED) + MOST_WANTED
    return draws * MAX_TOP_LOGPROBS + rows * a_beam


def beam_table(groups: list[tuple[BeamRows, int]], requests: list[tuple[float, ...]]) -> Records:
    """The table that selects and moves beams. A group is its rows, and where its entries start."""
    records, rows_at = [], extra_at(BEAMS, len(groups))
    for (rows, start, end), entries_at in groups:
        records.append((entries_at, len(rows), rows_at, start, end))
        rows_at += len(rows)
    all_rows = [np.array(place.rows, np.int32) for place, _ in groups]
    return pack(np.array(records, BEAMS), np.array(requests, TOP_K_REQUEST), all_rows)


class TopKPlan:
    """A step's top-k requests, for top logprobs and beams, and where each one's entries go."""

    def __init__(self, plan: DrawPlan, capacity: int, vocab_size: int, run_length: int) -> None:
        self._vocab_size, self._run_length = vocab_size, run_length
        # The top-k requests over logits, for each run of draws.
        self._draws = len(plan.configs)
        self.of_run = [
            TopKRequests(vocab_size, run_length) for _ in range(0, self._draws, run_length)
        ]
        # The requests that select a group's best from its beams' candidates, and those groups.
        self.selections: list[tuple[float, ...]] = []
        self.groups: list[tuple[BeamRows, int]] = []
        self.visible, self._hidden = 0, capacity
        # By k: the draws that list so many top logprobs. Their entries come first, in this order.
        self._top: dict[int, list[int]] = defaultdict(list)
        self._candidates: list[tuple[BeamDraw, slice, slice]] = []
        for draw, config in enumerate(plan.configs):
            if config.top_logprobs:
                self._top[config.top_logprobs].append(draw)
        for k, draws in self._top.items():
            for draw, start in zip(draws, count(self._reserve(k * len(draws), True).start, k)):
                self.of_run[draw // run_length].add_logprobs(draw % run_length, k, start)
        for beams in plan.beams:
            self._add_beams(beams)

    def _reserve(self, size: int, visible: bool) -> slice:
        if visible:
            self.visible += size
            return slice(self.visible - size, self.visible)
        self._hidden -= size
        return slice(self._hidden, self._hidden + size)

    def _add_beams(self, beams: BeamDraw) -> None:
        width, first = len(beams.place.rows), self.visible
        sizes = [min(width, self._vocab_size)] * len(beams.scores)
        self._select(beams, self._list(beams, beams.endings, sizes, inside=False))
        if beams.wanted is None:
            self.groups.append((beams.place, first))
        else:
            sizes = _sizes(beams.wanted, MOST_WANTED)
            self._list(beams, beams.wanted, sizes, inside=True, visible=True)
        middle, sizes = self.visible, _sizes(beams.endings, beams.most_endings)
        if any(sizes):
            self._select(beams, self._list(beams, beams.endings, sizes, inside=True))
        self._candidates.append((beams, slice(first, middle), slice(middle, self.visible)))

    def _list(
        self,
        beams: BeamDraw,
        masks: list[TokenMask | None],
        sizes: list[int],
        inside: bool,
        visible: bool = False,
    ) -> list[int]:
        """Lists each beam's best tokens inside, or outside, its mask. Returns the lists' bounds."""
        bounds = list(accumulate(sizes, initial=self._reserve(sum(sizes), visible).start))
        for beam, (mask, size, score) in enumerate(zip(masks, sizes, beams.scores, strict=True)):
            if size:
                run, draw = divmod(beams.first_draw + beam, self._run_length)
                self.of_run[run].add_beam(draw, size, bounds[beam], mask, inside, beam, score)
        return bounds

    def _select(self, beams: BeamDraw, bounds: list[int]) -> None:
        """The best of all; then of each stage a fair share, or of the furthest a whole width."""
        width = len(beams.place.rows)
        runs = [(0, len(beams.scores), width)]
        if len(beams.stages) > 1:
            share = -(-width // len(beams.stages))
            for start, end in pairwise(accumulate(beams.stages, initial=0)):
                runs.append((start, end, share if start else width))
        for start, end, k in runs:
            if length := bounds[end] - bounds[start]:
                best = self._reserve(k, visible=True)
                self.selections.append((bounds[start], length, k, best.start, 0, 0, 0, 0, 0.0))

    def top_logprobs(self, entries: Records, normalisers: NDArray[np.float32]) -> list[bytes]:
        """By draw, most likely first, packed as in `Logprobs`."""
        found, start = [b""] * self._draws, 0
        for k, draws in self._top.items():
            listed = entries[start : start + k * len(draws)]
            start += len(listed)
            is_there = listed["score"] > -np.inf
            logits = np.where(is_there, listed["logit"], -np.inf).reshape(-1, k)
            order = (-logits).argsort(kind="stable") + np.arange(0, len(listed), k)[:, None]
            rows = np.empty(order.shape, _LOGPROB)
            rows["token"] = np.where(is_there, listed["token"], ABSENT)[order]
            rows["logprob"] = logits.ravel()[order] - normalisers[draws][:, None]
            for draw, row in zip(
                draws, rows.view(f"V{k * _LOGPROB.itemsize}").ravel().tolist(), strict=True
            ):
                found[draw] = row
        return found

    def candidates(
        self, entries: Records, normalisers: NDArray[np.float32]
    ) -> dict[int, Candidates]:
        if not self._candidates:
            return {}
        first = self._candidates[0][1].start
        first_draws = np.array([beams.first_draw for beams, _, _ in self._candidates]).repeat(
            [finishing.stop - going_on.start for _, going_on, finishing in self._candidates]
        )
        listed = entries[first:]
        # An entry that is not there may name any beam.
        logprobs = listed["logit"] - normalisers.take(first_draws + listed["beam"], mode="clip")
        columns = (listed["score"], listed["token"], logprobs, listed["beam"])
        rows = [*zip(*[column.tolist() for column in columns], strict=True)]

        found = {}
        for beams, *parts in self._candidates:
            going_on, finishing = (rows[part.start - first : part.stop - first] for part in parts)
            if beams.wanted is not None:
                # The stages' selections overlap the best of all.
                going_on, finishing = [*dict.fromkeys(going_on)], [*dict.fromkeys(finishing)]
            elif finishing:
                # What ranks below every next beam is outside the width.
                least = min(going_on)[0]
                finishing = [row for row in finishing if row[0] >= least]
            found[beams.first_draw] = Candidates(_present(going_on), _present(finishing))
        return found


def _present(rows: list[tuple[float, int, float, int]]) -> list[Candidate]:
    return [tuple.__new__(Candidate, row) for row in rows if row[0] > -math.inf]


def _sizes(masks: list[TokenMask | None], most: int) -> list[int]:
    distinct = {id(mask): mask for mask in masks if mask is not None}
    sizes = {
        key: min(int(np.bitwise_count(mask.view(np.uint32)).sum()), most)
        for key, mask in distinct.items()
    }
    return [sizes.get(id(mask), 0) for mask in masks]
