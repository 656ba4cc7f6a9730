"""Writes running sequences' next tokens into a step.

There are no prefill and decode phases: a sequence's computed positions catch up with its tokens,
and it draws a token whenever they have.
"""

import bisect
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..plan import LONGEST_DRAFT, PAGE_SIZE, STILL_ON_DEVICE, AdapterRun, ForwardPlan, ImageSpan
from .kv_cache_manager import KVCacheManager
from .pages import pages_for
from .sequence_group import NO_DRAFT, Sequence, SequenceGroup, Stem

G = TypeVar("G", bound=SequenceGroup)


@dataclass(slots=True)
class Step(Generic[G]):
    """The scheduler's output: a forward plan, and who scores or draws from it."""

    forward: ForwardPlan = field(default_factory=ForwardPlan)
    # A group, prompt positions to score, and the index in the step of the first one's token.
    scored: list[tuple[G, range, int]] = field(default_factory=list)
    # The sequences that draw.
    ready: dict[G, list[Sequence]] = field(default_factory=dict)
    # How many of them have a draft.
    drafting: int = 0


class BatchBuilder(Generic[G]):
    """Fills one `Step` with groups' tokens and drafts, within a budget of tokens."""

    def __init__(
        self, cache_manager: KVCacheManager, budget: int, kept_back: int, longest_draft: int
    ) -> None:
        """Each sequence's last token is free, and `budget` is for the others. Only small jobs
        may use the part of it that is kept back."""
        self.step: Step[G] = Step()
        self._cache_manager, self._caches = cache_manager, cache_manager.cache_groups
        self._is_paged = all(each.is_paged for each in self._caches)
        self._budget = self._whole_budget = budget
        self._kept_back = kept_back
        self._longest_draft = max(min(longest_draft, LONGEST_DRAFT), 0) if self._is_paged else 0
        self._last_stem: Stem | None = None

    def budget_for(self, group: G) -> int:
        return self._budget if group.call.is_small else max(self._budget - self._kept_back, 0)

    def advance(self, group: G, sequences: list[Sequence]) -> None:
        if group.adapter is None:
            return self._advance(group, sequences)
        forward = self.step.forward
        first = len(forward.token_ids)
        self._advance(group, sequences)
        if tokens := range(first, len(forward.token_ids)):
            forward.adapters.append(AdapterRun(tokens, group.adapter.slot))

    def _advance(self, group: G, sequences: list[Sequence]) -> None:
        stem = group.stem
        if stem is None or not sequences:
            return
        if stem.computed < stem.length:
            self._extend_stem(group, stem)
            if stem.computed < stem.length:
                return
        if self._caches and not all(each.is_settled(stem) for each in self._caches):
            return
        caught_up = []
        for sequence in sequences:
            if sequence.drawn < group.draw_limit:
                behind = group.last_position + sequence.drawn - sequence.computed
                if not behind or (self._catch_up(group, stem, sequence, behind) and self._is_paged):
                    caught_up.append(sequence)
        if caught_up and not (group.lockstep and len(caught_up) < group.size):
            self._add_last_tokens(group, stem, caught_up)

    def _extend_stem(self, group: G, stem: Stem) -> None:
        start = stem.computed
        end = min(start + self.budget_for(group), stem.length)
        for each in self._caches:
            end = each.chunk_end(stem, end)
        if group.images:
            end = self._around_images(group, start, end)
        if end == start:
            return
        self._budget = max(self._budget - (end - start), 0)
        if group.images:
            first = len(self.step.forward.token_ids)
            self.step.forward.images.append(ImageSpan(first, range(start, end), group.images))
        self._cache_manager.extend_stem(group, stem, end)
        if scored := range(max(start, group.unscored.start), min(end, group.unscored.stop)):
            first = len(self.step.forward.token_ids) + scored.start - start
            self.step.scored.append((group, scored, first))
            group.unscored = group.unscored[len(scored) :]
        self._add_span(group, stem, group.running[0].row, start, stem.tokens[start:end], None)

    def _around_images(self, group: G, start: int, end: int) -> int:
        """Moves a chunk's end out of an image that must be computed whole."""
        for image in group.images:
            if image.is_bidirectional and image.start < end < image.stop:
                # A budget that has shrunk may be less than an image. The buffers never are.
                is_first = image.start <= start and self._budget == self._whole_budget
                return image.stop if is_first else max(image.start, start)
        return end

    def _catch_up(self, group: G, stem: Stem, sequence: Sequence, behind: int) -> bool:
        longest = (each.longest_catch_up for each in self._caches)
        if count := min(behind, self.budget_for(group), *longest):
            self._budget -= count
            start = sequence.computed
            sequence.computed += count
            tokens = group.tokens(sequence, start, sequence.computed)
            self._add_span(group, stem, sequence.row, start, tokens, sequence)
        return count == behind

    def _add_span(
        self, group: G, stem: Stem, row: int, start: int, tokens: list[int], own: Sequence | None
    ) -> None:
        forward, end = self.step.forward, start + len(tokens)
        shared = self._shared_with_last(stem)
        forward.add_span(row, start, tokens, group.number, shared, group.rope_offset)
        pages, skipped = (own.pages, stem.first_own_page) if own else (stem.pages, 0)
        forward.pages += pages[start // PAGE_SIZE - skipped : pages_for(end) - skipped]
        for each in self._caches:
            each.add_span(forward, group, stem, own, range(start, end))

    def _add_last_tokens(self, group: G, stem: Stem, sequences: list[Sequence]) -> None:
        """Nearly every span is one of these, so each is written with no further call."""
        forward, ready = self.step.forward, self.step.ready
        token_ids, shared = forward.token_ids, self._shared_with_last(stem)
        for sequence in sequences:
            output_ids, start, size = sequence.output_ids, sequence.computed, 1
            sequence.hidden, sequence.draft = len(token_ids), NO_DRAFT
            if sequence.drawn > len(output_ids):
                token_ids.append(STILL_ON_DEVICE)
            else:
                token_ids.append(output_ids[-1] if output_ids else group.prompt[-1])
            page = start // PAGE_SIZE - stem.first_own_page
            forward.pages.append(sequence.pages[page])
            if self._longest_draft and (draft := self._draft(group, stem, sequence)):
                sequence.draft, size = draft, 1 + len(draft)
                self.step.drafting += 1
                token_ids += draft
                end_page = pages_for(start + size) - stem.first_own_page
                forward.pages += sequence.pages[page + 1 : end_page]
            forward.spans += (sequence.row, start, size, group.number, shared, group.rope_offset)
            if self._caches:
                for each in self._caches:
                    each.add_span(forward, group, stem, sequence, range(start, start + size))
            shared = stem.computed
            sequence.computed = start + 1
            sequence.drawn += 1
        ready[group] = ready[group] + sequences if group in ready else sequences

    def _draft(self, group: G, stem: Stem, sequence: Sequence) -> list[int]:
        """What the step on the device draws after each token of its draft, and then new guesses.

        However much of that draft is right, the span then holds the sequence's true last token.
        """
        most = min(self._budget, group.draw_limit - sequence.drawn - 1)
        if sequence.drafter is None or most < 1:
            return NO_DRAFT
        unseen = sequence.drawn - len(sequence.output_ids)
        assumed = sequence.checked if unseen else NO_DRAFT
        draft = [STILL_ON_DEVICE] * min(len(assumed), most)
        if (new := min(self._longest_draft, most - len(assumed))) > 0:
            draft += sequence.drafter.propose(sequence.output_ids, assumed, unseen, new)
        if draft:
            del draft[self._room_for(len(draft), group, stem, sequence) :]
            self._budget -= len(draft)
        return draft

    def _room_for(self, count: int, group: G, stem: Stem, sequence: Sequence) -> int:
        """How many tokens can follow the sequence's last. It takes pages for up to `count`."""
        room = (stem.first_own_page + len(sequence.pages)) * PAGE_SIZE - sequence.computed - 1
        # A draft takes another page only when no other sequence could miss it, and not where
        # that would free a window's pages, which this step may still read.
        while (
            room < count
            and not self._caches
            and self._cache_manager.free_share > 0.1
            and self._cache_manager.grow(group, stem, sequence)
        ):
            room += PAGE_SIZE
        return room

    def _shared_with_last(self, stem: Stem) -> int:
        last, self._last_stem = self._last_stem, stem
        if last is stem:
            return stem.computed
        if last is None or stem.first_page != last.first_page or stem.first_page < 0:
            return 0
        if stem.neighbour is None or stem.neighbour[0] is not last.pages:
            # Only whole pages are shared, and one in common means that all before it are equal.
            both = range(min(stem.first_own_page, last.first_own_page))
            common = bisect.bisect_left(both, True, key=lambda i: stem.pages[i] != last.pages[i])
            stem.neighbour = (last.pages, common * PAGE_SIZE)
        return min(stem.neighbour[1], stem.computed, last.computed)
