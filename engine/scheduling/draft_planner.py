"""Plans a drafter's work for each step: which sequences draft, and over which tokens."""

from typing import NamedTuple

from ..plan import (
    LONGEST_DRAFT,
    PAGE_SIZE,
    STILL_ON_DEVICE,
    DrafterProfile,
    DraftLane,
    DraftPlan,
    ForwardPlan,
)
from .draft_policy import DraftPolicy, FixedLength
from .pages import pages_for
from .sequence_group import Sequence, SequenceGroup, Stem

# What a sequence is assumed still to generate, unless it has generated more.
_USUAL_OUTPUT = 128


class _Span(NamedTuple):
    """A sequence's last span."""

    # From a position to its token's index in the step.
    shift: int
    stop: int
    # With a lane: a smaller model has computed the positions before this one.
    drafted_to: int


class DraftPlanner:
    """Gives lanes to sequences. A drafter keeps its keys at the model's own slots.

    So it needs no accounts but, for a smaller model, of how far it has got: it computes nothing
    for sequences that do not draft, and catches up when they begin.
    """

    def __init__(self, profile: DrafterProfile) -> None:
        self.profile = profile
        policy = DraftPolicy if profile.is_adaptive else FixedLength
        self.policy = policy(profile.cost, profile.longest_draft)
        self.plan, self.length = DraftPlan(), 0
        # Whether the policy chose that length, and so may learn from the step's time.
        self.is_chosen = False
        self._spans: dict[Sequence, _Span] = {}
        self._last_spans: dict[Sequence, _Span] = {}
        # The digest of what a smaller model last computed at each page, if that was a whole one.
        self._computed: dict[int, bytes] = {}

    def begin_step(self, running: int) -> None:
        self._last_spans, self._spans = self._spans, {}
        self.is_chosen = 0 < running <= self.profile.most_lanes
        self.length = self.policy.choose(running) if self.is_chosen else 0
        if self.plan.lanes or self.plan.catch_up.token_ids:
            self.plan = DraftPlan()

    def forget(self) -> None:
        """After a step that broke off."""
        self._spans, self._computed = {}, {}

    def note_start(self, sequences: list[Sequence]) -> None:
        """Their last spans, if any, were in rows and pages that they have since given up."""
        for sequence in sequences:
            self._last_spans.pop(sequence, None)

    def note_span(self, sequence: Sequence, first_token: int, positions: range) -> None:
        lanes = self.plan.lanes
        has_lane = lanes and lanes[-1].row == sequence.row
        drafted_to = lanes[-1].base + lanes[-1].length if has_lane else 0
        self._spans[sequence] = _Span(first_token - positions.start, positions.stop, drafted_to)

    def add_lane(
        self, group: SequenceGroup, stem: Stem, sequence: Sequence, guesses: list[int], most: int
    ) -> int:
        """Returns the length of its draft, which may be 0. `guesses` are being checked."""
        base, last = sequence.computed, self._last_spans.get(sequence)
        length = min(self.length, most, LONGEST_DRAFT - len(guesses))
        is_full = len(self.plan.lanes) == self.profile.most_lanes
        if length < 1 or is_full or last is None or last.stop < base + len(guesses):
            return 0
        window, stop = self.plan.window, base + len(guesses) + length
        if self.profile.is_head:
            # A head's token has the feature of one position, and the embedding of the next.
            start = predicting = base - 1
            stop += 1
        else:
            sequence.drafter_computed = max(sequence.drafter_computed, min(last.drafted_to, base))
            if not self._catch_up(group, stem, sequence):
                return 0
            start, predicting = sequence.drafter_computed, base
            sequence.drafter_computed = base + 1
        first = len(window.token_ids) + predicting - start
        self.plan.lanes.append(
            DraftLane(sequence.row, base, guesses, length, first, last.shift + start)
        )
        tokens = group.tokens(sequence, start, base + 1) + [STILL_ON_DEVICE] * (stop - base - 1)
        self._add_span(window, group, stem, sequence, start, tokens)
        return length

    def _catch_up(self, group: SequenceGroup, stem: Stem, sequence: Sequence) -> bool:
        """Returns whether what is left for a smaller model fits in the window."""
        if not stem.drafter_computed:
            pairs = zip(stem.pages[: stem.first_own_page], group.digests, strict=False)
            for page, digest in pairs:
                if self._computed.get(page) != digest:
                    break
                stem.drafter_computed += PAGE_SIZE
        start = max(sequence.drafter_computed, stem.drafter_computed)
        base, plan = sequence.computed, self.plan.catch_up
        if start >= stem.length and base - start <= LONGEST_DRAFT:
            sequence.drafter_computed = start
            return True
        remaining = min(group.max_tokens - sequence.drawn, max(sequence.drawn, _USUAL_OUTPUT))
        end = min(base, start + self.profile.most_catch_up - len(plan.token_ids))
        if end == start or not self.policy.affords_catch_up(base - start, end - start, remaining):
            return False
        if start < (stem_end := min(end, stem.length)):
            self._add_span(plan, group, stem, sequence, start, stem.tokens[start:stem_end])
            whole = slice(start // PAGE_SIZE, stem_end // PAGE_SIZE)
            self._computed.update(zip(stem.pages[whole], group.digests[whole], strict=False))
            start = stem.drafter_computed = stem_end
        if start < end:
            self._add_span(plan, group, stem, sequence, start, group.tokens(sequence, start, end))
        sequence.drafter_computed = end
        return end == base

    def _add_span(
        self, plan: ForwardPlan, group: SequenceGroup, stem: Stem, sequence: Sequence, start: int,
        tokens: list[int],
    ) -> None:  # fmt: skip
        """Adds positions that are all the stem's, or all the sequence's own."""
        is_own, rope_offset = start >= stem.length, group.rope_offset * self.profile.is_head
        pages, skipped = (sequence.pages, stem.first_own_page) if is_own else (stem.pages, 0)
        pages = pages[start // PAGE_SIZE - skipped : pages_for(start + len(tokens)) - skipped]
        plan.add_span(sequence.row, start, tokens, group.number, 0, rope_offset)
        plan.pages += pages
        for page in pages:
            self._computed.pop(page, None)
