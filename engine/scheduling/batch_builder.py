"""Writes running sequences' next tokens into a step.

There are no prefill and decode phases: a sequence's computed positions catch up with its tokens,
and it draws a token whenever they have.
"""

import bisect
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..plan import (
    LONGEST_DRAFT,
    PAGE_SIZE,
    STILL_ON_DEVICE,
    AdapterRun,
    DraftPlan,
    ForwardPlan,
    ImageSpan,
)
from .draft_planner import DraftPlanner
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
    # How many of them would gain from being read before the next step is planned.
    drafting: int = 0
    # What the drafter does first, and whose each lane is.
    drafts: DraftPlan | None = None
    lanes: list[tuple[G, Sequence]] = field(default_factory=list)
    # The length of its lanes, if it has no other tokens whose number varies: its time then tells.
    timed_length: int | None = None


class BatchBuilder(Generic[G]):
    """Fills one `Step` with groups' tokens and drafts, within a budget of tokens."""

    def __init__(
        self,
        cache_manager: KVCacheManager,
        budget: int,
        kept_back: int,
        longest_guess: int,
        planner: DraftPlanner | None = None,
        lag: int = 0,
    ) -> None:
        """Each sequence's last token is free, and `budget` is for the others. Only small jobs
        may use the part of it that is kept back, and only lagging sequences the first `lag`."""
        self.step: Step[G] = Step()
        self._cache_manager, self._caches = cache_manager, cache_manager.cache_groups
        self._is_paged = all(each.is_paged for each in self._caches)
        self._for_lag = min(lag, budget)
        self._budget = self._whole_budget = budget - self._for_lag
        self._kept_back = kept_back
        self._longest_guess, self._planner = max(min(longest_guess, LONGEST_DRAFT), 0), planner
        self._has_head = planner is not None and planner.profile.is_head
        self.may_draft = bool(self._longest_guess or (planner and planner.length))
        self._is_plain = not (self.may_draft or lag)
        self._has_prompts = self._has_guesses = False
        self._last_stem: Stem | None = None

    def finish(self) -> Step[G]:
        step, planner = self.step, self._planner
        if planner is None:
            return step
        plan, forward = planner.plan, step.forward
        if plan.lanes or plan.catch_up.token_ids:
            step.drafts = plan
        longest = max((lane.length for lane in plan.lanes), default=0)
        is_uniform = planner.is_chosen and longest == planner.length and not self._has_guesses
        if is_uniform and forward.token_ids and not (self._has_prompts or plan.catch_up.token_ids):
            step.timed_length = planner.length
        return step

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
        if caught_up and (self._is_plain or group.lockstep):
            if not group.lockstep or len(caught_up) == group.size:
                self._add_last_tokens(group, stem, caught_up)
        else:
            for sequence in caught_up:
                self._add_with_draft(group, stem, sequence)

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
        self._add_span(group, stem, group.running[0], start, stem.tokens[start:end], None)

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
            self._add_span(group, stem, sequence, start, tokens, sequence)
        return count == behind

    def _add_span(
        self,
        group: G,
        stem: Stem,
        by: Sequence,
        start: int,
        tokens: list[int],
        own: Sequence | None,
        known: int | None = None,
    ) -> None:
        """Only `known` of the tokens are followed by ones that the host knows; by default, all."""
        forward, end = self.step.forward, start + len(tokens)
        shared = self._shared_with_last(stem)
        if known is None:
            known, self._has_prompts = len(tokens), True
        if self._has_head and known:
            following = group.tokens(by, start + 1, start + known + 1)
            forward.following.append((len(forward.token_ids), following))
        forward.add_span(by.row, start, tokens, group.number, shared, group.rope_offset)
        pages, skipped = (own.pages, stem.first_own_page) if own else (stem.pages, 0)
        forward.pages += pages[start // PAGE_SIZE - skipped : pages_for(end) - skipped]
        for each in self._caches:
            each.add_span(forward, group, stem, own, range(start, end))

    def _add_last_tokens(self, group: G, stem: Stem, sequences: list[Sequence]) -> None:
        """Under load nearly every span is one of these, so each is written with no further call."""
        forward, ready = self.step.forward, self.step.ready
        token_ids, shared = forward.token_ids, self._shared_with_last(stem)
        for sequence in sequences:
            output_ids, start = sequence.output_ids, sequence.computed
            sequence.hidden, sequence.draft = len(token_ids), NO_DRAFT
            if sequence.drawn > len(output_ids):
                token_ids.append(STILL_ON_DEVICE)
            else:
                token_ids.append(output_ids[-1] if output_ids else group.prompt[-1])
            forward.pages.append(sequence.pages[start // PAGE_SIZE - stem.first_own_page])
            forward.spans += (sequence.row, start, 1, group.number, shared, group.rope_offset)
            shared = stem.computed
            sequence.computed = start + 1
            sequence.drawn += 1
            if self._caches:
                for each in self._caches:
                    each.add_span(forward, group, stem, sequence, range(start, start + 1))
        ready[group] = ready[group] + sequences if group in ready else sequences

    def _add_with_draft(self, group: G, stem: Stem, sequence: Sequence) -> None:
        """Adds a sequence's last token, with its lag before it and any draft after it."""
        if (lag := 0 if self._is_paged else sequence.lag) > self._for_lag:
            return
        self._for_lag -= lag
        base, first = sequence.computed, len(self.step.forward.token_ids)
        draft = self._draft(group, stem, sequence) if sequence.guesser else NO_DRAFT
        tokens = group.tokens(sequence, base - lag, base + 1) + draft
        sequence.hidden, sequence.draft, sequence.lag = first + lag, draft, 0
        sequence.computed += 1
        sequence.drawn += 1
        self._add_span(group, stem, sequence, base - lag, tokens, sequence, known=lag)
        self.step.ready.setdefault(group, []).append(sequence)
        if self._planner:
            self._planner.note_span(sequence, first + lag, range(base, base + 1 + len(draft)))

    def _draft(self, group: G, stem: Stem, sequence: Sequence) -> list[int]:
        """What the step on the device draws after each token of its draft, and then new guesses.

        However much of that draft is right, the span then holds the sequence's true last token.
        """
        assert sequence.guesser is not None
        room = (stem.first_own_page + len(sequence.pages)) * PAGE_SIZE - sequence.computed - 1
        most = min(self._budget, group.draw_limit - sequence.drawn - 1, room)
        if self._has_head:
            # It reads a span's next tokens where the device keeps the drawn ones.
            most = min(most, LONGEST_DRAFT)
        planner, unseen = self._planner, sequence.drawn - len(sequence.output_ids)
        assumed = sequence.checked if unseen else NO_DRAFT
        draft, most = [STILL_ON_DEVICE] * min(len(assumed), most), most - len(assumed)
        guesses, gains = NO_DRAFT, bool(draft) and sequence.checked_for is sequence.guesser
        if (count := min(self._longest_guess, most)) > 0:
            to_beat = planner.policy.speed(planner.length) if planner else 1.0
            guesses = sequence.guesser.propose(sequence.output_ids, assumed, unseen, count, to_beat)
        if guesses:
            sequence.drafted_by, gains, self._has_guesses = sequence.guesser, True, True
        elif planner and (count := planner.add_lane(group, stem, sequence, assumed, most)):
            guesses, sequence.drafted_by = [STILL_ON_DEVICE] * count, planner.policy.acceptance
            gains = planner.profile.tokens_are_costly
            self.step.lanes.append((group, sequence))
        self.step.drafting += gains
        self._budget -= len(draft) + len(guesses)
        return draft + guesses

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
