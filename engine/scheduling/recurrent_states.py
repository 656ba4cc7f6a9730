"""Slots for recurrent layers' states: one for each sequence, and checkpoints of prompts."""

from dataclasses import dataclass

from ..plan import EMPTY_STATE, PAGE_SIZE, ROWS_LAST_STATE, ForwardPlan, StateSlots
from .blocks import BlockPool
from .cache_group import CacheGroup
from .sequence_group import Sequence, SequenceGroup, Stem

# Templates end a prompt with a few tokens, such as an empty thought, that the next turn leaves out.
_UNSETTLED_TOKENS = 4
# For a job to run alone: its stem's, and one choice's.
LEAST_STATES = 2


@dataclass(slots=True)
class _Progress:
    # The slot that holds the state after the stem's computed tokens.
    latest: int
    # Positions at which to leave a checkpoint, in order.
    marks: list[int]


class RecurrentStateCache(CacheGroup):
    """The recurrent layers' states. A stem holds its own slot, then any checkpoint that it starts
    from. A span reads one slot and writes another, and never what its own step writes."""

    is_paged = False

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self._progress: dict[Stem, _Progress] = {}
        self._written: list[Stem] = []
        # The slot and digest of each checkpoint that this step writes.
        self._checkpoints: list[tuple[int, bytes]] = []

    def begin_step(self) -> None:
        while self._written:
            stem = self._written.pop()
            slots = self.held.get(stem, [])
            self.pool.release(slots[1:])
            del slots[1:]
        while self._checkpoints:
            slot, digest = self._checkpoints.pop()
            self.pool.publish([slot], [digest])
            self.pool.release([slot])

    def usable_prefix(self, digests: list[bytes]) -> int:
        counts = range(len(digests), 0, -1)
        return next((count for count in counts if self.pool.find([digests[count - 1]])), 0)

    def _checkpoint(self, group: SequenceGroup, stem: Stem) -> list[int]:
        return self.pool.find(group.digests[: stem.computed // PAGE_SIZE][-1:])

    def _own_slots(self, group: SequenceGroup) -> int:
        """A beam reads its parent's slot while the parent's row is written, so it has two.
        A lone sequence goes on in its stem's."""
        return 2 if group.lockstep else int(group.size > 1)

    def most_blocks(self, stem_length: int, beams: int, own_pages: int) -> int:
        return 2 * beams + 1

    def blocks_needed(self, group: SequenceGroup, stem: Stem, own: list[int], headroom: int) -> int:
        slots = len(own) * self._own_slots(group)
        if stem is not group.stem:
            slots += 1 + self.pool.count_unheld(self._checkpoint(group, stem))
        return slots

    def place_stem(self, group: SequenceGroup, stem: Stem, matched: int) -> None:
        checkpoint = self._checkpoint(group, stem)
        self.pool.hold(checkpoint)
        self.held[stem] = [self.pool.take(), *checkpoint]
        # Later prompts are likely to part from this one where it parted from an earlier one
        # (a common system prompt), or at its end (the next turn of a chat).
        end = (stem.length - _UNSETTLED_TOKENS) // PAGE_SIZE
        pages = {matched, end} if group.digests else set()
        marks = sorted(page * PAGE_SIZE for page in pages if page * PAGE_SIZE > stem.computed)
        self._progress[stem] = _Progress(checkpoint[0] if checkpoint else EMPTY_STATE, marks)

    def start(self, group: SequenceGroup, stem: Stem, sequence: Sequence, takes_tail: bool) -> None:
        self.held[sequence] = [self.pool.take() for _ in range(self._own_slots(group))]

    def chunk_end(self, stem: Stem, end: int) -> int:
        """A span leaves at most one checkpoint."""
        marks = self._progress[stem].marks
        return marks[0] if len(marks) > 1 and marks[1] <= end else end

    def is_settled(self, stem: Stem) -> bool:
        return stem not in self._written

    def add_span(
        self, plan: ForwardPlan, group: SequenceGroup, stem: Stem, own: Sequence | None, span: range
    ) -> None:
        progress = self._progress[stem]
        if own is not None:
            slots = self.held[own] or self.held[stem][:1]
            source = progress.latest if span.start == stem.length else ROWS_LAST_STATE
            guessed = max(span.stop - own.computed, 0)
            plan.state_slots.append(
                StateSlots(source, slots[span.stop % len(slots)], 0, 0, guessed)
            )
            return
        after = slot = 0
        if progress.marks and progress.marks[0] <= span.stop:
            mark = progress.marks.pop(0)
            if self.pool.free:
                after, slot = mark - span.start, self.pool.take()
                self._checkpoints.append((slot, group.digests[mark // PAGE_SIZE - 1]))
        plan.state_slots.append(StateSlots(progress.latest, self.held[stem][0], after, slot))
        progress.latest = self.held[stem][0]
        self._written.append(stem)

    def release(self, holder: Stem | Sequence) -> None:
        super().release(holder)
        if isinstance(holder, Stem):
            del self._progress[holder]

    def withdraw(self, stem: Stem) -> None:
        """A state depends on no later token, so a checkpoint holds NaN only if every prompt that
        could find it would fail as well."""
