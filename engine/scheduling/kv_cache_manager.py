"""Gives rows and pages to groups and their sequences, and takes them back."""

from collections.abc import Callable

from ..plan import PAGE_SIZE, RowFill
from .cache_group import CacheGroup
from .pages import PagePool, extend_digests, pages_for
from .sequence_group import Sequence, SequenceGroup, Stem


class KVCacheManager:
    def __init__(
        self, pages: int, rows: int, prefix_caching: bool, side: CacheGroup | None = None
    ) -> None:
        self.pool = PagePool(pages)
        self.side = side or CacheGroup()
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
        """The share that is free, of the rows or of a pool of the cache, whichever is scarcest."""
        pools = [pool for pool in (self.pool, self.side.pool) if pool.total]
        return min(len(self._free_rows) / self._rows, *(pool.free / pool.total for pool in pools))

    @property
    def admissible_share(self) -> float:
        """As `free_share`, less the page that admission leaves for each running sequence."""
        return min(self.free_share, (self.pool.free - self.running) / self.pool.total)

    def longest_beams(self, prompt_length: int, width: int) -> int:
        """The most tokens that so many beams could reach with the whole cache to themselves."""
        stem = prompt_length - 1
        pages = (self.pool.total - stem // PAGE_SIZE) // width
        pages = min(pages, self.side.most_own_pages(stem, width))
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
            fills.append(RowFill(rows, stem.pages, self.side.row_pages(stem)))
        return admitted

    def _has_room(
        self, group: SequenceGroup, stem: Stem, sequences: list[Sequence], headroom: int
    ) -> bool:
        """A stem that is not yet the group's holds only the pages that it found."""
        length, side = len(stem.tokens), self.side
        own = [group.pages_needed(sequence, length) for sequence in sequences]
        pages = sum(own) - (length % PAGE_SIZE > 0 and not stem.tail_taken)
        side_cost = sum(side.sequence_cost(group, count) for count in own)
        if stem is not group.stem:
            pages += pages_for(length) - len(stem.pages) + self.pool.count_unheld(stem.pages)
            side_cost += side.stem_cost(group, stem)
        return pages + headroom <= self.pool.free and side.has_room(side_cost, headroom)

    def _place_stem(
        self, group: SequenceGroup, sequences: list[Sequence], headroom: int
    ) -> Stem | None:
        tokens = group.common_tokens()[:-1]
        found: list[int] = []
        if self._prefix_caching:
            extend_digests(group.digests, tokens, len(tokens) // PAGE_SIZE, group.salt)
            # A cached position has no hidden state to score.
            unscored = group.unscored.start if group.unscored else len(tokens)
            found = self.pool.find(group.digests[: unscored // PAGE_SIZE])
        usable = self.side.usable_prefix(group.digests[: len(found)])
        stem = Stem(tokens, found[:usable], usable * PAGE_SIZE, len(tokens) // PAGE_SIZE)
        if not self._has_room(group, stem, sequences, headroom):
            return None
        self.pool.hold(stem.pages)
        stem.pages += [self.pool.take() for _ in range(pages_for(len(tokens)) - usable)]
        self.side.place_stem(group, stem, len(found))
        if not sequences[0].drawn and not sequences[0].index:
            self.cached_tokens += stem.computed
        group.stem = stem
        return stem

    def _start(self, group: SequenceGroup, stem: Stem) -> Sequence:
        sequence = group.waiting.popleft()
        length = sequence.computed = len(stem.tokens)
        sequence.row = self._free_rows.pop()
        takes_tail = length % PAGE_SIZE > 0 and not stem.tail_taken
        sequence.contiguous = takes_tail or not length % PAGE_SIZE
        if takes_tail:
            stem.tail_taken = True
            sequence.pages = stem.pages[-1:]
            self.pool.hold(sequence.pages)
        missing = group.pages_needed(sequence, length) - len(sequence.pages)
        sequence.pages += [self.pool.take() for _ in range(missing)]
        self.side.start(group, stem, sequence, takes_tail)
        group.running.append(sequence)
        group.call.running += 1
        return sequence

    def grow(self, group: SequenceGroup, stem: Stem, sequence: Sequence) -> bool:
        """Gives a running sequence another page, if there is one."""
        if not (self.side.make_way(group, stem, sequence) and self.pool.free):
            return False
        sequence.pages.append(self.pool.take())
        self.side.grow(sequence)
        return True

    def extend_stem(self, group: SequenceGroup, stem: Stem, end: int) -> None:
        """Its pages can be found at once: each layer writes its keys before any token reads."""
        if self._prefix_caching:
            whole = slice(stem.computed // PAGE_SIZE, end // PAGE_SIZE)
            self.pool.publish(stem.pages[whole], group.digests[whole])
        stem.computed = end

    def release(self, group: SequenceGroup, sequence: Sequence) -> None:
        stem = group.stem
        assert stem is not None
        sound = sequence.contiguous and not group.lockstep and stem.computed == len(stem.tokens)
        if self._prefix_caching and sound:
            tokens = group.prompt + sequence.output_ids
            whole = min(sequence.computed, len(tokens)) // PAGE_SIZE
            digests = group.digests[: stem.first_own_page]
            extend_digests(digests, tokens, whole, group.salt)
            own = digests[stem.first_own_page :]
            self.pool.publish(sequence.pages[: len(own)], own)
            self.side.publish(sequence, own)
        self.pool.release(sequence.pages)
        self.side.release(sequence)
        self._free_rows.append(sequence.row)
        sequence.pages, sequence.row = [], -1
        group.running.remove(sequence)
        group.call.running -= 1

    def release_stem(self, group: SequenceGroup) -> None:
        if group.stem is not None:
            self.pool.release(group.stem.pages)
            self.side.release(group.stem)
            group.stem = None

    def distrust(self, group: SequenceGroup) -> None:
        """Keeps what a failed group computed, which may hold NaN, out of the prefix cache."""
        if group.stem is not None:
            self.pool.withdraw(group.stem.pages)
            self.side.withdraw(group.stem)
        for sequence in group.running:
            sequence.contiguous = False
