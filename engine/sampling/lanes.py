"""Lays out a step's lists of best tokens, and reads them back.

Entries that the host reads come first; beams' candidates that only the device reads are taken
from the far end.
"""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from prong.engine.plan import BeamDraw, BeamRows, Candidate, Candidates, DrawPlan
from prong.engine.request import MAX_CHOICES, MAX_TOP_LOGPROBS
from prong.engine.sampling.draw_table import Lane
from prong.engine.token_mask import TokenMask
from prong.kernels.tables import BEAMS, LANE, Records, extra_at, pack

# A beam's candidates that go on, that finish it, and that are wanted of it.
_LISTS_A_BEAM = 3


def most_entries(draws: int, rows: int) -> int:
    return draws * MAX_TOP_LOGPROBS + rows * _LISTS_A_BEAM * (min(rows, MAX_CHOICES) + 1)


def beam_table(groups: list[tuple[BeamRows, int]], lanes: list[tuple[float, ...]]) -> Records:
    """Each group is its rows, and where the entries that name their parents start."""
    records, rows_at = [], extra_at(BEAMS, len(groups))
    for (rows, start, end), entries_at in groups:
        records.append((entries_at, len(rows), rows_at, start, end))
        rows_at += len(rows)
    all_rows = [np.array(place.rows, np.int32) for place, _ in groups]
    return pack(np.array(records, BEAMS), np.array(lanes, LANE), all_rows)


class Lanes:
    def __init__(self, plan: DrawPlan, capacity: int, vocab_size: int, run_length: int) -> None:
        self._vocab_size, self._run_length = vocab_size, run_length
        # The lanes over logits, for each run of draws.
        self.of_run: dict[int, list[Lane]] = defaultdict(list)
        # The lanes that select a group's best from its beams' candidates, and those groups.
        self.selections: list[tuple[float, ...]] = []
        self.groups: list[tuple[BeamRows, int]] = []
        self.visible, self._hidden = 0, capacity
        self._top: dict[int, slice] = {}
        self._candidates: dict[int, tuple[list[slice], slice]] = {}
        for draw, rule in enumerate(plan.rules):
            if k := rule.top_logprobs:
                self._top[draw] = entries = self._reserve(k, visible=True)
                self._add((draw, k, entries.start, None, 0, -1, 0.0))
        for beams in plan.beams:
            self._add_beams(beams)

    def _add(self, lane: Lane) -> None:
        self.of_run[lane[0] // self._run_length].append(lane)

    def _reserve(self, count: int, visible: bool) -> slice:
        if visible:
            self.visible += count
            return slice(self.visible - count, self.visible)
        self._hidden -= count
        return slice(self._hidden, self._hidden + count)

    def _add_beams(self, beams: BeamDraw) -> None:
        going_on = self._list(beams, beams.endings, inside=False)
        finishing = self._list(beams, beams.endings, inside=True)
        if beams.wanted is not None:
            wanted = self._list(beams, beams.wanted, inside=True)
            self._candidates[beams.first_draw] = ([going_on, wanted], finishing)
            return
        going_on, finishing = self._select(beams, going_on), self._select(beams, finishing)
        self._candidates[beams.first_draw] = ([going_on], finishing)
        self.groups.append((beams.place, going_on.start))

    def _list(self, beams: BeamDraw, masks: list[TokenMask | None], inside: bool) -> slice:
        """Lists each beam's best tokens inside, or outside, its mask."""
        k = min(len(beams.place.rows), self._vocab_size)
        sizes = [k] * len(masks)
        if inside:
            distinct = {id(mask): mask for mask in masks if mask is not None}
            members = {
                key: int(np.bitwise_count(mask.view(np.uint32)).sum())
                for key, mask in distinct.items()
            }
            # Every wanted token is listed, however narrow the search.
            most = MAX_CHOICES if masks is beams.wanted else k
            sizes = [min(members.get(id(mask), 0), most) for mask in masks]
        entries = self._reserve(sum(sizes), visible=beams.wanted is not None)
        at = entries.start
        for beam, (mask, size, score) in enumerate(zip(masks, sizes, beams.scores, strict=True)):
            if size:
                excluded_bit = int(mask is not None and not inside)
                self._add((beams.first_draw + beam, size, at, mask, excluded_bit, beam, score))
                at += size
        return entries

    def _select(self, beams: BeamDraw, listed: slice) -> slice:
        length = listed.stop - listed.start
        best = self._reserve(len(beams.place.rows) if length else 0, visible=True)
        if length:
            k = best.stop - best.start
            self.selections.append((listed.start, length, k, best.start, 0, 0, 0, 0, 0.0))
        return best

    def top_logprobs(
        self, entries: Records, normalisers: NDArray[np.float32]
    ) -> dict[int, tuple[tuple[int, float], ...]]:
        found = {}
        for draw, where in self._top.items():
            listed = entries[where][entries[where]["score"] > -np.inf]
            listed = listed[np.argsort(-listed["logit"], kind="stable")]
            logprobs = listed["logit"] - normalisers[draw]
            found[draw] = tuple(zip(listed["token"].tolist(), logprobs.tolist(), strict=True))
        return found

    def candidates(
        self, entries: Records, normalisers: NDArray[np.float32]
    ) -> dict[int, Candidates]:
        def read(first_draw: int, where: slice) -> list[Candidate]:
            listed = entries[where][entries[where]["score"] > -np.inf]
            listed["logit"] -= normalisers[first_draw + listed["beam"]]
            return list(map(Candidate._make, listed.tolist()))

        return {
            first: Candidates(
                list(dict.fromkeys(each for where in going_on for each in read(first, where))),
                read(first, finishing),
            )
            for first, (going_on, finishing) in self._candidates.items()
        }
