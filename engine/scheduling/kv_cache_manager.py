"""Gives rows and pages to groups and their sequences, and takes them back."""

import bisect
from collections.abc import Callable, Iterable

from ..plan import PAGE_SIZE, RowFill
from .cache_group import CacheGroup
from .pages import Pool, extend_digests, pages_for
from .sequence_group import Sequence, SequenceGroup, Stem


class KVCacheManager:
    """The host's accounts of the rows, of the main pages, and of each cache group."""

    def __init__(
        self, pool: Pool, rows: int, prefix_caching: bool, cache_groups: Iterable[CacheGroup] = ()
    ) -> None:
        self.pool = pool
        self.cache_groups = list(cache_groups)
        self._pools = [self.pool, *(each.pool for each in self.cache_groups)]
        self._rows = rows
        self._free_rows = list(range(rows - 1, -1, -1))
        self._prefix_caching = prefix_caching
        self.cached_tokens = 0

    @property
    def running(self) -> int:
        return self._rows - len(self._free_rows)

    @property
    def free_rows(self) -> int:
        return len(self._free_rows)

    @property
    def free_share(self) -> float:
        """The share that is free, of the rows, the pages or the blocks, whichever is scarcest."""
        return min([self.free_rows / self._rows] + [pool.free / pool.total for pool in self._pools])

    @property
    def admissible_share(self) -> float:
        """As `free_share`, less the page that admission leaves for each running sequence."""
        return min(self.free_share, (self.pool.free - self.running) / self.pool.total)

    def longest_beams(self, prompt_length: int, width: int) -> int:
        """The most tokens that so many beams could reach with the whole cache to themselves."""
        stem, pool = prompt_length - 1, self.pool
        room = pool.total - stem // PAGE_SIZE

        def overflows(pages: int) -> bool:
            blocks = sum(each.most_blocks(stem, width, pages) for each in self.cache_groups)
            return width * pages + blocks * pool.block_pages > room

        pages = bisect.bisect_left(range(1, room // width + 1), True, key=overflows)
        return max(pages * PAGE_SIZE - stem % PAGE_SIZE, 0)

    def admit(
        self, group: SequenceGroup, fills: list[RowFill], more: Callable[[], bool]
    ) -> list[Sequence]:
        """Starts the group's waiting sequences while there is room, and `more` says so."""
        # A page for each running sequence is left free, so that admission causes no preemption.
        headroom = self.running
        admitted: list[Sequence] = []
        while group.waiting and more():
            together = list(group.waiting) if group.lockstep else [group.waiting[0]]
            if len(together) > len(self._free_rows):
                break
            stem = group.stem or self._place_stem(group, together, headroom)
            if stem is None or not self._has_room(group, stem, together, headroom):
                break
            admitted += [self._start(group, stem) for _ in together]
            headroom = self.running
        # A row that computes a whole stem by itself notes the slots as it goes.
        if admitted and (stem := group.stem) and stem.pages and (stem.computed or group.size > 1):
            rows = [sequence.row for sequence in admitted]
            window_pages = [page for each in self.cache_groups for page in each.row_pages(stem)]
            fills.append(RowFill(rows, stem.pages, window_pages))
        return admitted

    def _has_room(
        self, group: SequenceGroup, stem: Stem, sequences: list[Sequence], headroom: int
    ) -> bool:
        """A stem that is not yet the group's holds only the pages that it found."""
        length = stem.length
        own = [group.pages_needed(sequence, length) for sequence in sequences]
        pages = sum(own) - (length % PAGE_SIZE > 0 and not stem.tail_taken)
        found = [] if stem is group.stem else stem.pages
        if stem is not group.stem:
            pages += pages_for(length) - len(found)
        blocks = sum(each.blocks_needed(group, stem, own, headroom) for each in self.cache_groups)
        return self.pool.has_room(found, pages + headroom, blocks)

    def _place_stem(
        self, group: SequenceGroup, sequences: list[Sequence], headroom: int
    ) -> Stem | None:
        tokens = group.common_tokens()[:-1]
        found: list[int] = []
        if self._prefix_caching:
            extend_digests(group.digests, tokens, len(tokens) // PAGE_SIZE, group.salt, group.marks)
            # A cached position has no hidden state to score.
            unscored = group.unscored.start if group.unscored else len(tokens)
            found = self.pool.find(group.digests[: unscored // PAGE_SIZE])
        usable = self._usable_prefix(group.digests[: len(found)])
        stem = Stem(tokens, found[:usable], usable * PAGE_SIZE, len(tokens) // PAGE_SIZE)
        if not self._has_room(group, stem, sequences, headroom):
            # Alone, only what it found can be in its way: those pages may pin too many blocks.
            stem.pages, stem.computed, usable = [], 0, 0
            is_alone = self.pool.free == self.pool.total
            if not (is_alone and self._has_room(group, stem, sequences, headroom)):
                return None
        # Whatever was found is held before anything is taken, which could evict it.
        self.pool.hold(stem.pages)
        for each in self.cache_groups:
            each.place_stem(group, stem, len(found))
        stem.pages += [self.pool.take() for _ in range(pages_for(len(tokens)) - usable)]
        stem.first_page = stem.pages[0] if stem.pages else -1
        if group.cached_tokens is None:
            group.cached_tokens = stem.computed
            self.cached_tokens += stem.computed
        group.stem = stem
        return stem

    def _usable_prefix(self, digests: list[bytes]) -> int:
        """The most of these pages that every cache group can start after."""
        counts = (each.usable_prefix(digests) for each in self.cache_groups)
        usable = min(counts, default=len(digests))
        return usable if usable == len(digests) else self._usable_prefix(digests[:usable])

    def _start(self, group: SequenceGroup, stem: Stem) -> Sequence:
        sequence = group.waiting.popleft()
        length = sequence.computed = stem.length
        sequence.row, sequence.lag, sequence.drafter_computed = self._free_rows.pop(), 0, 0
        takes_tail = length % PAGE_SIZE > 0 and not stem.tail_taken
        sequence.contiguous = takes_tail or not length % PAGE_SIZE
        if takes_tail:
            stem.tail_taken = True
            sequence.pages = stem.pages[-1:]
            self.pool.hold(sequence.pages)
        missing = group.pages_needed(sequence, length) - len(sequence.pages)
        sequence.pages += [self.pool.take() for _ in range(missing)]
        for each in self.cache_groups:
            each.start(group, stem, sequence, takes_tail)
        group.running.append(sequence)
        group.call.running += 1
        return sequence

    def grow(self, group: SequenceGroup, stem: Stem, sequence: Sequence) -> bool:
        """Gives a running sequence another page, if there is one."""
        blocks = 0
        for each in self.cache_groups:
            blocks += each.make_way(group, stem, sequence)
        if not self.pool.has_room([], 1, blocks):
            return False
        sequence.pages.append(self.pool.take())
        for each in self.cache_groups:
            each.grow(sequence)
        return True

    def extend_stem(self, group: SequenceGroup, stem: Stem, end: int) -> None:
        """Advances a stem. Its pages can be found at once: a layer writes keys before it reads."""
        if self._prefix_caching:
            whole = slice(stem.computed // PAGE_SIZE, end // PAGE_SIZE)
            self.pool.publish(stem.pages[whole], group.digests[whole])
        stem.computed = end

    def release(self, group: SequenceGroup, sequence: Sequence) -> None:
        stem = group.stem
        assert stem is not None
        sound = sequence.contiguous and not group.lockstep and stem.computed == stem.length
        whole = min(sequence.computed, len(group.prompt) + len(sequence.output_ids)) // PAGE_SIZE
        if self._prefix_caching and sound and whole > stem.first_own_page:
            tokens = group.prompt + sequence.output_ids
            digests = group.digests[: stem.first_own_page]
            extend_digests(digests, tokens, whole, group.salt, group.marks)
            own = digests[stem.first_own_page :]
            self.pool.publish(sequence.pages[: len(own)], own)
            for each in self.cache_groups:
                each.publish(sequence, own)
        self._release(sequence)
        self._free_rows.append(sequence.row)
        sequence.pages, sequence.row = [], -1
        group.running.remove(sequence)
        group.call.running -= 1

    def release_stem(self, group: SequenceGroup) -> None:
        if group.stem is not None:
            self._release(group.stem)
            group.stem = None

    def _release(self, holder: Stem | Sequence) -> None:
        self.pool.release(holder.pages)
        for each in self.cache_groups:
            each.release(holder)

    def begin_step(self) -> None:
        for each in self.cache_groups:
            each.begin_step()

    def empty_prefix_cache(self) -> None:
        self.pool.withdraw_all()

    def distrust(self, group: SequenceGroup) -> None:
        """Keeps what a failed group computed, which may hold NaN, out of the prefix cache."""
        if group.stem is not None:
            self.pool.withdraw(group.stem.pages)
            for each in self.cache_groups:
                each.withdraw(group.stem)
        for sequence in group.running:
            sequence.contiguous = False
