"""Chooses the tokens of each step.

There are no prefill and decode phases: a sequence's computed positions catch up with its tokens,
and it draws a token whenever they have. Jobs are served, and spared preemption, oldest first.
"""

import bisect
import itertools
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from prong.engine.plan import PAGE_SIZE, STILL_ON_DEVICE, ForwardPlan
from prong.engine.scheduling.group import Group, Sequence, Stem
from prong.engine.scheduling.pages import pages_for
from prong.engine.scheduling.residency import Residency

G = TypeVar("G", bound=Group)

# A sequence that draws, the index of its last token in the step, and the draft that follows it.
Ready = tuple[Sequence, int, list[int]]
_NO_DRAFT: list[int] = []


@dataclass(slots=True)
class Step(Generic[G]):
    forward: ForwardPlan = field(default_factory=ForwardPlan)
    # A group, prompt positions to score, and the index in the step of the first one's token.
    scored: list[tuple[G, range, int]] = field(default_factory=list)
    ready: list[tuple[G, list[Ready]]] = field(default_factory=list)
    drafted: int = 0


class Scheduler(Generic[G]):
    def __init__(self, residency: Residency, prefill_tokens: int, draft_tokens: int) -> None:
        """A step holds the last token of every running sequence, and `prefill_tokens` others.
        Drafts fill a step up to `draft_tokens`, the size that costs no more than one token."""
        self.residency = residency
        self._pool = residency.pool
        self._prefill_tokens = prefill_tokens
        self._draft_tokens = draft_tokens
        self._numbers = itertools.count()
        # Oldest first.
        self.groups: dict[G, None] = {}
        # Groups with a stem, by its first page: those with a common prefix are neighbours.
        self._resident: list[G] = []
        self.preemptions = 0
        self._step: Step[G] = Step()
        self._budget = 0
        self._most_drafted = 0
        self._last_stem: Stem | None = None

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

    def plan(self) -> Step[G]:
        step = self._step = Step()
        self._budget, self._last_stem = self._prefill_tokens, None
        preemptions = self.preemptions
        queued = self._reserve_pages()
        self._most_drafted = self._draft_tokens // max(self.residency.running, 1) - 1
        for group in self._resident:
            self._advance(group, group.running)
        if self.preemptions == preemptions:
            self._admit(queued)
        # Between waves a stem stays only if the next wave starts now, or it could block older jobs.
        for group in queued:
            if not group.running:
                self._drop_stem(group)
        return step

    def _reserve_pages(self) -> list[G]:
        """Finds a slot for each running sequence's next token. Returns the groups that wait."""
        queued = []
        for group in self.groups:
            if (stem := group.stem) is not None:
                last_position = len(group.prompt) - 1 - stem.first_own_page * PAGE_SIZE
                for sequence in group.running:
                    if (
                        last_position + sequence.drawn >= len(sequence.pages) * PAGE_SIZE
                        and sequence.drawn < group.max_tokens
                    ):
                        self._grow(sequence)
            if group.waiting:
                queued.append(group)
        return queued

    def _grow(self, sequence: Sequence) -> None:
        while not self._pool.free:
            self._preempt_youngest()
            if sequence.row < 0:
                return
        sequence.pages.append(self._pool.take())

    def _preempt_youngest(self) -> None:
        group = next(group for group in reversed(self.groups) if group.stem is not None)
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

    def _admit(self, queued: list[G]) -> None:
        for group in queued:
            # Waiting for room in a step lets a prompt find the pages of those ahead of it.
            if not self._budget:
                return
            if not self.residency.has_its_share(group):
                placed = group.stem is not None
                admitted = self.residency.admit(group, self._step.forward.fills)
                if group.stem is not None and not placed:
                    bisect.insort(self._resident, group, key=_first_page)
                self._advance(group, admitted)
            if group.waiting and not self.residency.has_its_share(group):
                return

    def _advance(self, group: G, sequences: list[Sequence]) -> None:
        stem = group.stem
        if stem is None or not sequences:
            return
        if stem.computed < len(stem.tokens):
            self._extend_stem(group, stem)
            if stem.computed < len(stem.tokens):
                return
        last_position = len(group.prompt) - 1
        caught_up = []
        for sequence in sequences:
            if sequence.drawn < group.max_tokens:
                if (behind := last_position + sequence.drawn - sequence.computed) > 0:
                    behind -= self._catch_up(group, stem, sequence, behind)
                if not behind:
                    caught_up.append(sequence)
        if caught_up and not (group.lockstep and len(caught_up) < group.size):
            self._step.ready.append((group, self._last_tokens(group, stem, caught_up)))

    def _extend_stem(self, group: G, stem: Stem) -> None:
        start = stem.computed
        end = min(start + self._budget, len(stem.tokens))
        if end == start:
            return
        self._budget -= end - start
        self.residency.extend_stem(group, stem, end)
        if scored := range(max(start, group.unscored.start), min(end, group.unscored.stop)):
            first = len(self._step.forward.token_ids) + scored.start - start
            self._step.scored.append((group, scored, first))
            group.unscored = group.unscored[len(scored) :]
        self._add_span(group, stem, group.running[0].row, start, stem.tokens[start:end], None)

    def _catch_up(self, group: G, stem: Stem, sequence: Sequence, behind: int) -> int:
        if count := min(behind, self._budget):
            self._budget -= count
            start = sequence.computed
            sequence.computed += count
            tokens = group.tokens(sequence, start, sequence.computed)
            self._add_span(group, stem, sequence.row, start, tokens, sequence)
        return count

    def _add_span(
        self, group: G, stem: Stem, row: int, start: int, tokens: list[int], own: Sequence | None
    ) -> None:
        forward = self._step.forward
        forward.spans += (row, start, len(tokens), group.number, self._shared_with_last(stem))
        forward.token_ids += tokens
        pages, skipped = (own.pages, stem.first_own_page) if own else (stem.pages, 0)
        end = pages_for(start + len(tokens))
        forward.pages += pages[start // PAGE_SIZE - skipped : end - skipped]

    def _last_tokens(self, group: G, stem: Stem, sequences: list[Sequence]) -> list[Ready]:
        forward, ready = self._step.forward, []
        for sequence in sequences:
            position, output = sequence.computed, sequence.output
            if sequence.drawn > len(output):
                token = STILL_ON_DEVICE
            else:
                token = output[-1] if output else group.prompt[-1]
            draft = self._draft(group, stem, sequence) if self._most_drafted > 0 else _NO_DRAFT
            ready.append((sequence, len(forward.token_ids), draft))
            if draft:
                self._add_span(group, stem, sequence.row, position, [token, *draft], sequence)
            else:
                # The same as `_add_span`, spelled out: it runs for every sequence in every step.
                shared = self._shared_with_last(stem)
                forward.spans += (sequence.row, position, 1, group.number, shared)
                forward.token_ids.append(token)
                forward.pages.append(sequence.pages[position // PAGE_SIZE - stem.first_own_page])
            sequence.computed += 1
            sequence.drawn += 1
        return ready

    def _draft(self, group: G, stem: Stem, sequence: Sequence) -> list[int]:
        most = min(self._most_drafted, self._budget, group.max_tokens - sequence.drawn - 1)
        # A draft takes at most one more page, and only when no other sequence could miss it.
        if sequence.drafter is None or most < 1 or self._pool.free <= self.residency.running:
            return _NO_DRAFT
        unseen = sequence.drawn - len(sequence.output)
        draft = sequence.drafter.propose(sequence.output, unseen, min(most, PAGE_SIZE - 1))
        last_page = (sequence.computed + len(draft)) // PAGE_SIZE - stem.first_own_page
        if last_page == len(sequence.pages):
            sequence.pages.append(self._pool.take())
        self._budget -= len(draft)
        self._step.drafted += len(draft)
        return draft

    def _shared_with_last(self, stem: Stem) -> int:
        last, self._last_stem = self._last_stem, stem
        if last is stem:
            return stem.computed
        if last is None or not stem.pages or not last.pages or stem.pages[0] != last.pages[0]:
            return 0
        if stem.neighbour is None or stem.neighbour[0] is not last.pages:
            # Only whole pages are shared, and one in common means that all before it are equal.
            both = range(min(stem.first_own_page, last.first_own_page))
            common = bisect.bisect_left(both, True, key=lambda i: stem.pages[i] != last.pages[i])
            stem.neighbour = (last.pages, common * PAGE_SIZE)
        return min(stem.neighbour[1], stem.computed, last.computed)


def _first_page(group: Group) -> list[int]:
    return group.stem.pages[:1] if group.stem else []
