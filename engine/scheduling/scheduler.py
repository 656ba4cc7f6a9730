"""Decides who runs.

Jobs start, and are spared preemption, oldest first, so the oldest always advances. Two rules keep
a large call from starving small ones: its sequences past the first few use only spare room, and
small calls may pass it, in the queue and in a step's budget.
"""

import bisect
import itertools
from functools import partial
from typing import Generic

from ..plan import LONGEST_DRAFT, PAGE_SIZE, DrafterProfile
from .adapter_slots import AdapterSlots
from .batch_builder import BatchBuilder, G, Step
from .draft_planner import DraftPlanner
from .kv_cache_manager import KVCacheManager
from .sequence_group import FEW_SEQUENCES, Sequence, SequenceGroup

# The share of rows and pages that a large call leaves for others.
_SPARE_SHARE = 0.2
_FREE_FOR_DRAFTS = 0.1


class Scheduler(Generic[G]):
    """Continuous batching: admits and preempts sequence groups, and plans each `Step`."""

    def __init__(
        self,
        cache_manager: KVCacheManager,
        prefill_tokens: int,
        draft_tokens: int,
        adapters: AdapterSlots | None = None,
        drafter: DrafterProfile | None = None,
    ) -> None:
        """A step holds the last token of every running sequence, and `prefill_tokens` others.
        The host's guesses fill a step up to `draft_tokens`, which cost no more than one token."""
        self.cache_manager = cache_manager
        self.prefill_tokens = prefill_tokens
        self._draft_tokens, self._adapters = draft_tokens, adapters
        self.draft_planner = DraftPlanner(drafter) if drafter else None
        self._numbers = itertools.count()
        # Oldest first.
        self.groups: dict[G, None] = {}
        # Groups with a stem, by its first page: those with a common prefix are neighbours.
        self._resident: list[G] = []
        # Groups that may outgrow LongRoPE's short factors.
        self._growing: dict[G, None] = {}
        # Whether the last step had no room for a job; and for one that others must make way for.
        self._lacked_room = self._turned_away = False
        self.preemptions = 0

    def add(self, group: G) -> None:
        group.number = next(self._numbers) % 2**31
        self.groups[group] = None
        if group.draw_limit < group.max_tokens:
            self._growing[group] = None

    def finish(self, group: G, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence.row < 0:
            group.waiting.remove(sequence)
        else:
            self.cache_manager.release(group, sequence)

    def remove(self, group: G) -> None:
        for sequence in [*group.running, *group.waiting]:
            self.finish(group, sequence)
        self._drop_stem(group)
        del self.groups[group]
        self._growing.pop(group, None)

    def evict(self, group: G) -> None:
        """Preempts all its sequences."""
        while group.running:
            self._preempt(group)

    def start_over(self) -> None:
        """Preempts everything, empties the prefix cache, and makes steps smaller from now on."""
        self.prefill_tokens = max(self.prefill_tokens // 2, min(self.prefill_tokens, 256))
        self.cache_manager.begin_step()
        while self._resident:
            self._preempt(self._resident[-1])
        self.cache_manager.empty_prefix_cache()
        if self.draft_planner:
            self.draft_planner.forget()

    def plan(self) -> Step[G]:
        cache_manager, preemptions = self.cache_manager, self.preemptions
        cache_manager.begin_step()
        self._make_way()
        for group in list(self._growing):
            self._follow_growth(group)
        queued, small_prompt_waits = self._reserve_pages()
        advancing = [each for each in self._resident if not (each.is_held or each.call.is_paused)]
        if self.draft_planner:
            self.draft_planner.begin_step(cache_manager.running)
        builder: BatchBuilder[G] = BatchBuilder(
            cache_manager,
            self.prefill_tokens,
            kept_back=self.prefill_tokens // 4 if small_prompt_waits else 0,
            longest_guess=self._draft_tokens // max(cache_manager.running, 1) - 1,
            planner=self.draft_planner,
            lag=self._lag(advancing),
        )
        if builder.may_draft:
            self._reserve_draft_pages(advancing)
        for group in advancing:
            builder.advance(group, group.running)
        # A sequence that was just preempted may have a token in flight, which it needs to resume.
        if self.preemptions == preemptions:
            self._admit(self._able_to_start(queued), builder)
        # Between waves a stem stays only if the next wave starts now, or it could block older jobs.
        for group in queued:
            if not group.running:
                self._drop_stem(group)
        return builder.finish()

    def _able_to_start(self, queued: list[G]) -> list[G]:
        """A group whose adapter is not on the device holds no other back."""
        able = [group for group in queued if not (group.is_held or group.call.is_paused)]
        if self._adapters is None:
            return able
        self._adapters.begin_step()
        served = [g for g in able if g.adapter is None or g.stem is not None or g.adapter.ask()]
        # Paused calls may be what holds the slots.
        self._lacked_room |= len(served) < len(able)
        return served

    def _make_way(self) -> None:
        """Takes room from paused calls when it is scarce, and from wide ones when it is owed."""
        cache_manager = self.cache_manager
        is_scarce = self._lacked_room or cache_manager.free_share <= _SPARE_SHARE
        if is_scarce and not all(group.call.is_paused for group in self.groups):
            for group in [each for each in self._resident if each.call.is_paused]:
                self.evict(group)
        while (
            self._turned_away
            and cache_manager.admissible_share < _SPARE_SHARE
            and (wide := self._wide())
        ):
            self._preempt(wide)
        self._lacked_room = self._turned_away = False

    def _follow_growth(self, group: G) -> None:
        """A group's sequences share a stem, so they take LongRoPE's long factors all together."""
        if group.is_held:
            return
        for sequence in [
            each for each in group.running if len(each.output_ids) == group.draw_limit
        ]:
            self.cache_manager.release(group, sequence)
            group.outgrown.append(sequence)
        if not (group.running or group.waiting):
            self._drop_stem(group)
            group.take_long_rope()
            del self._growing[group]

    def _reserve_pages(self) -> tuple[list[G], bool]:
        """Finds a slot for each running sequence's next token. Returns the groups with waiting
        sequences, and whether a small call's prompt is still to be computed."""
        queued, small_prompt_waits = [], False
        for group in self.groups:
            if group.waiting:
                queued.append(group)
            stem = group.stem
            if stem is None or stem.computed < stem.length:
                small_prompt_waits |= group.call.is_small and not group.call.is_paused
                continue
            last_position = group.last_position - stem.first_own_page * PAGE_SIZE
            for sequence in group.running:
                while (
                    last_position + sequence.drawn >= len(sequence.pages) * PAGE_SIZE
                    and sequence.drawn < group.draw_limit
                    and sequence.row >= 0
                    and not self.cache_manager.grow(group, stem, sequence)
                ):
                    self._preempt(self._wide() or self._youngest())
        return queued, small_prompt_waits

    def _reserve_draft_pages(self, groups: list[G]) -> None:
        """Takes pages for drafts, as long as no other sequence could miss them."""
        manager = self.cache_manager
        pools = [manager.pool, *(each.pool for each in manager.cache_groups)]
        for group in groups:
            stem = group.stem
            assert stem is not None
            last_position = group.last_position - stem.first_own_page * PAGE_SIZE
            for sequence in group.running:
                reach = last_position + min(sequence.drawn + LONGEST_DRAFT, group.draw_limit - 1)
                is_short = sequence.guesser and reach >= len(sequence.pages) * PAGE_SIZE
                if is_short and all(pool.free > _FREE_FOR_DRAFTS * pool.total for pool in pools):
                    manager.grow(group, stem, sequence)

    def _lag(self, groups: list[G]) -> int:
        """The tokens that recurrent states must take in again."""
        if all(each.is_paged for each in self.cache_manager.cache_groups):
            return 0
        return sum([sequence.lag for group in groups for sequence in group.running])

    def _wide(self) -> G | None:
        """The youngest group that can be preempted, and leave its call its first few sequences."""
        for group in reversed(self.groups):
            lost = len(group.running) if group.lockstep else 1
            if group.running and group.call.running - lost >= FEW_SEQUENCES:
                return group
        return None

    def _youngest(self) -> G:
        return next(group for group in reversed(self.groups) if group.stem is not None)

    def _preempt(self, group: G) -> None:
        for sequence in group.running[::-1] if group.lockstep else group.running[-1:]:
            self.cache_manager.release(group, sequence)
            group.waiting.appendleft(sequence)
            self.preemptions += 1
        if not group.running:
            self._drop_stem(group)

    def _drop_stem(self, group: G) -> None:
        if group.stem is not None:
            self._resident.remove(group)
            self.cache_manager.release_stem(group)
            if group.adapter:
                group.adapter.release()

    def _admit(self, queued: list[G], builder: BatchBuilder[G]) -> None:
        blocked = False
        for group in queued:
            call = group.call
            if call.running >= FEW_SEQUENCES or (blocked and not call.is_small):
                continue
            # Waiting for room in a step lets a prompt find the pages of those ahead of it.
            has_budget = builder.budget_for(group) > 0
            if has_budget:
                self._start(group, builder, FEW_SEQUENCES)
            if group.waiting and call.running < FEW_SEQUENCES:
                blocked, is_oldest = True, group is self._oldest()
                self._lacked_room |= has_budget
                self._turned_away = has_budget and (call.is_small or is_oldest)
                # Nothing passes the oldest job, so room is bound to be made for it.
                if call.is_small or (is_oldest and not group.running):
                    return
        for group in () if blocked else queued:
            if group.waiting and (group.running or builder.budget_for(group) > 0):
                self._start(group, builder, group.call.most_running)

    def _oldest(self) -> G:
        return next(group for group in self.groups if not group.call.is_paused)

    def _start(self, group: G, builder: BatchBuilder[G], most: int) -> None:
        placed = group.stem is not None
        more = partial(self._may_start, group, most)
        admitted = self.cache_manager.admit(group, builder.step.forward.fills, more)
        if self.draft_planner:
            self.draft_planner.note_start(admitted)
        if group.stem is not None and not placed:
            bisect.insort(self._resident, group, key=_first_page)
            if group.adapter:
                group.adapter.hold()
        # A stem advances once a step, with the first of its sequences.
        stem = group.stem
        if stem and (len(admitted) == len(group.running) or stem.computed == stem.length):
            builder.advance(group, admitted)

    def _may_start(self, group: G, most: int) -> bool:
        running = group.call.running
        return running < FEW_SEQUENCES or (
            running < most and self.cache_manager.free_share > _SPARE_SHARE
        )


def _first_page(group: SequenceGroup) -> int:
    return group.stem.first_page if group.stem else -1
