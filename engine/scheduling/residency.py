"""Gives rows and pages to groups and their sequences, and takes them back."""

from prong.engine.plan import PAGE_SIZE, RowFill
from prong.engine.scheduling.group import Group, Sequence, Stem
from prong.engine.scheduling.pages import PagePool, extend_digests, pages_for


class Residency:
    def __init__(self, pages: int, rows: int, prefix_caching: bool) -> None:
        self.pool = PagePool(pages)
        self._rows = rows
        self._free_rows = list(range(rows - 1, -1, -1))
        self._prefix_caching = prefix_caching
        # A large n runs in waves, and leaves rows for other jobs.
        self._most_rows_a_group = max(1, rows * 4 // 5)
        self.cached_tokens = 0

    @property
    def running(self) -> int:
        return self._rows - len(self._free_rows)

    def has_its_share(self, group: Group) -> bool:
        return not group.lockstep and len(group.running) >= self._most_rows_a_group

    def admit(self, group: Group, fills: list[RowFill]) -> list[Sequence]:
        """Starts as many of the group's waiting sequences as there is room for."""
        least = list(group.waiting) if group.lockstep else [group.waiting[0]]
        if len(least) > len(self._free_rows):
            return []
        # A page for each running sequence is left free, so that admission causes no preemption.
        headroom = self.running
        stem = group.stem or self._place_stem(group, least, headroom)
        if stem is None:
            return []
        admitted: list[Sequence] = []
        needed = self._own_pages(group, stem, least)
        while needed + headroom <= self.pool.free:
            admitted += [self._start(group, stem) for _ in least]
            if not group.waiting or not self._free_rows or self.has_its_share(group):
                break
            headroom = self.running
            needed = self._own_pages(group, stem, [group.waiting[0]])
        # A row that computes a whole stem by itself notes the slots as it goes.
        if admitted and stem.pages and (stem.computed or group.size > 1):
            fills.append(RowFill([sequence.row for sequence in admitted], stem.pages))
        return admitted

    def _own_pages(self, group: Group, stem: Stem, sequences: list[Sequence]) -> int:
        length = len(stem.tokens)
        in_tail = length % PAGE_SIZE > 0 and not stem.tail_taken
        return sum(group.pages_needed(sequence, length) for sequence in sequences) - in_tail

    def _place_stem(self, group: Group, least: list[Sequence], headroom: int) -> Stem | None:
        tokens = group.common_tokens()[:-1]
        found: list[int] = []
        if self._prefix_caching:
            extend_digests(group.digests, tokens, len(tokens) // PAGE_SIZE)
            # A cached position has no hidden state to score.
            usable = group.unscored.start if group.unscored else len(tokens)
            found = self.pool.find(group.digests[: usable // PAGE_SIZE])
        stem = Stem(tokens, found, len(found) * PAGE_SIZE, len(tokens) // PAGE_SIZE)
        fresh = pages_for(len(tokens)) - len(found)
        needed = fresh + self.pool.count_unheld(found) + self._own_pages(group, stem, least)
        if needed + headroom > self.pool.free:
            return None
        self.pool.hold(found)
        stem.pages += [self.pool.take() for _ in range(fresh)]
        if not least[0].drawn and not least[0].index:
            self.cached_tokens += stem.computed
        group.stem = stem
        return stem

    def _start(self, group: Group, stem: Stem) -> Sequence:
        sequence = group.waiting.popleft()
        length = sequence.computed = len(stem.tokens)
        sequence.row = self._free_rows.pop()
        sequence.contiguous = not length % PAGE_SIZE or not stem.tail_taken
        if length % PAGE_SIZE and not stem.tail_taken:
            stem.tail_taken = True
            sequence.pages = stem.pages[-1:]
            self.pool.hold(sequence.pages)
        missing = group.pages_needed(sequence, length) - len(sequence.pages)
        sequence.pages += [self.pool.take() for _ in range(missing)]
        group.running.append(sequence)
        return sequence

    def extend_stem(self, group: Group, stem: Stem, end: int) -> None:
        """Its pages can be found at once: each layer writes its keys before any token reads."""
        if self._prefix_caching:
            whole = slice(stem.computed // PAGE_SIZE, end // PAGE_SIZE)
            self.pool.publish(stem.pages[whole], group.digests[whole])
        stem.computed = end

    def release(self, group: Group, sequence: Sequence) -> None:
        stem = group.stem
        assert stem is not None
        sound = sequence.contiguous and not group.lockstep and stem.computed == len(stem.tokens)
        if self._prefix_caching and sound:
            tokens = group.prompt + sequence.output
            whole = min(sequence.computed, len(tokens)) // PAGE_SIZE
            digests = group.digests[: stem.first_own_page]
            extend_digests(digests, tokens, whole)
            own = digests[stem.first_own_page :]
            self.pool.publish(sequence.pages[: len(own)], own)
        self.pool.release(sequence.pages)
        self._free_rows.append(sequence.row)
        sequence.pages, sequence.row = [], -1
        group.running.remove(sequence)

    def release_stem(self, group: Group) -> None:
        if group.stem is not None:
            self.pool.release(group.stem.pages)
            group.stem = None

    def distrust(self, group: Group) -> None:
        """Keeps what a failed group computed, which may hold NaN, out of the prefix cache."""
        if group.stem is not None:
            self.pool.withdraw(group.stem.pages)
        for sequence in group.running:
            sequence.contiguous = False
