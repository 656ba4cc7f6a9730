"""Decides who runs.

Jobs start, and are spared preemption, oldest first, so the oldest always advances. Two rules keep
a large job from starving small ones: its sequences past the first few use only spare room, and
small jobs may pass it, in the queue and in a step's budget.
"""

import bisect
import itertools
from functools import partial
from typing import Generic

from prong.engine.plan import PAGE_SIZE
from prong.engine.scheduling.group import FEW_SEQUENCES, Group, Sequence
from prong.engine.scheduling.residency import Residency
from prong.engine.scheduling.spans import G, Step, StepWriter

# The share of rows and pages that a large n leaves for other jobs.
_SPARE_SHARE = 0.2


class Scheduler(Generic[G]):
    def __init__(self, residency: Residency, prefill_tokens: int, draft_tokens: int) -> None:
        """A step holds the last token of every running sequence, and `prefill_tokens` others.
        Drafts fill a step up to `draft_tokens`, the size that costs no more than one token."""
        self.residency = residency
        self._prefill_tokens = prefill_tokens
        self._draft_tokens = draft_tokens
        self._numbers = itertools.count()
        # Oldest first.
        self.groups: dict[G, None] = {}
        # Groups with a stem, by its first page: those with a common prefix are neighbours.
        self._resident: list[G] = []
        self._turned_away = False
        self.preemptions = 0

    def add(self, group: G) -> None:
        group.number = next(self._numbers) % 2**31
        self.groups[group] = None

    def finish(self, group: G, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence.row < 0:
            group.waiting.remove(sequence)
        else:
            self.residency.release(group, sequence)

    def remove(self, group: G) -> None:
        for sequence in [*group.running, *group.waiting]:
            self.finish(group, sequence)
        self._drop_stem(group)
        del self.groups[group]

    def start_over(self) -> None:
        """Preempts everything, empties the prefix cache, and makes steps smaller from now on."""
        self._prefill_tokens = max(self._prefill_tokens // 2, min(self._prefill_tokens, 256))
        self.residency.side.begin_step()
        while self._resident:
            self._preempt(self._resident[-1])
        self.residency.pool.withdraw_all()
        self.residency.side.pool.withdraw_all()

    def plan(self) -> Step[G]:
        residency, preemptions = self.residency, self.preemptions
        residency.side.begin_step()
        while (
            self._turned_away and residency.free_share < _SPARE_SHARE and (wide := self._widest())
        ):
            self._preempt(wide)
        self._turned_away = False
        small_prompt_waits = self._reserve_pages()
        writer: StepWriter[G] = StepWriter(
            residency,
            self._prefill_tokens,
            kept_back=self._prefill_tokens // 4 if small_prompt_waits else 0,
            longest_draft=self._draft_tokens // max(residency.running, 1) - 1,
        )
        for group in self._resident:
            writer.advance(group, group.running)
        queued = [group for group in self.groups if group.waiting]
        # A sequence that was just preempted may have a token in flight, which it needs to resume.
        if self.preemptions == preemptions:
            self._admit(queued, writer)
        # Between waves a stem stays only if the next wave starts now, or it could block older jobs.
        for group in queued:
            if not group.running:
                self._drop_stem(group)
        return writer.step

    def _reserve_pages(self) -> bool:
        """Finds a slot for each running sequence's next token. Says whether a small job's prompt
        is still to be computed."""
        small_prompt_waits = False
        for group in self.groups:
            stem = group.stem
            if stem is None or stem.computed < len(stem.tokens):
                small_prompt_waits |= group.is_small
                continue
            last_position = len(group.prompt) - 1 - stem.first_own_page * PAGE_SIZE
            for sequence in group.running:
                while (
                    last_position + sequence.drawn >= len(sequence.pages) * PAGE_SIZE
                    and sequence.drawn < group.max_tokens
                    and sequence.row >= 0
                    and not self.residency.grow(group, stem, sequence)
                ):
                    self._preempt(self._widest() or self._youngest())
        return small_prompt_waits

    def _widest(self) -> G | None:
        wide = (g for g in self._resident if len(g.running) > FEW_SEQUENCES and not g.lockstep)
        return max(wide, key=lambda group: len(group.running), default=None)

    def _youngest(self) -> G:
        return next(group for group in reversed(self.groups) if group.stem is not None)

    def _preempt(self, group: G) -> None:
        for sequence in group.running[::-1] if group.lockstep else group.running[-1:]:
            self.residency.release(group, sequence)
            group.waiting.appendleft(sequence)
            self.preemptions += 1
        if not group.running:
            self._drop_stem(group)

    def _drop_stem(self, group: G) -> None:
        if group.stem is not None:
            self._resident.remove(group)
            self.residency.release_stem(group)

    def _admit(self, queued: list[G], writer: StepWriter[G]) -> None:
        blocked = False
        for group in queued:
            if len(group.running) >= FEW_SEQUENCES or (blocked and not group.is_small):
                continue
            # Waiting for room in a step lets a prompt find the pages of those ahead of it.
            has_budget = writer.budget_for(group) > 0
            if has_budget:
                self._start(group, writer, FEW_SEQUENCES)
            if group.waiting and len(group.running) < FEW_SEQUENCES:
                blocked = True
                self._turned_away = has_budget and (group.is_small or group is self._oldest())
                # Nothing passes the oldest job, so room is bound to be made for it.
                if group.is_small or (not group.running and group is self._oldest()):
                    return
        if not blocked:
            for group in queued:
                self._start(group, writer, group.size)

    def _oldest(self) -> G:
        return next(iter(self.groups))

    def _start(self, group: G, writer: StepWriter[G], most: int) -> None:
        placed = group.stem is not None
        more = partial(self._may_start, group, most)
        admitted = self.residency.admit(group, writer.step.forward.fills, more)
        if group.stem is not None and not placed:
            bisect.insort(self._resident, group, key=_first_page)
        # A stem advances once a step, with the first of its sequences.
        stem = group.stem
        if stem and (len(admitted) == len(group.running) or stem.computed == len(stem.tokens)):
            writer.advance(group, admitted)

    def _may_start(self, group: G, most: int) -> bool:
        running = len(group.running)
        return running < FEW_SEQUENCES or (
            running < most and self.residency.free_share > _SPARE_SHARE
        )


def _first_page(group: Group) -> list[int]:
    return group.stem.pages[:1] if group.stem else []
