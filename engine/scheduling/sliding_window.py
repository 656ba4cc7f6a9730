"""Pages for the sliding-window layers, which are given up as they leave the window."""

from ..plan import PAGE_SIZE, ForwardPlan
from .blocks import BlockPool
from .cache_group import CacheGroup
from .pages import pages_for
from .sequence_group import Sequence, SequenceGroup, Stem

_GONE = -1
# What a row may compute in one step, however small the pool.
SHORT_SPAN = 512
# A span's first page may be partly before its window, and a draft may follow it.
_SLACK_PAGES = 2


def _ring_pages(window: int, span: int) -> int:
    """The most pages that a row reads and writes in a step that computes that many tokens."""
    return pages_for(window + span) + _SLACK_PAGES


def _least_ring(window: int, prefill_tokens: int) -> int:
    return _ring_pages(window, min(prefill_tokens, SHORT_SPAN))


def least_pages(window: int, prefill_tokens: int, context: int) -> int:
    """For one sequence at its worst: its stem's ring, and a ring of its own."""
    return min(2 * _least_ring(window, prefill_tokens), pages_for(context)) + 1


def pages_for_jobs(window: int, prefill_tokens: int, jobs: int, tokens: int) -> int:
    """For the last of that many single sequences to start, while the others generate."""
    starting = min(pages_for(tokens), _least_ring(window, prefill_tokens))
    generating = min(pages_for(tokens), pages_for(window) + 1)
    # Admission leaves a page for each.
    return starting + (jobs - 1) * generating + jobs


class SlidingWindowCache(CacheGroup):
    """The sliding-window layers' pages: one for each of a holder's main pages. A long run of tokens
    still to be computed goes round a ring, whose pages are held each time that they are listed."""

    def __init__(self, pool: BlockPool, window: int, prefill_tokens: int) -> None:
        super().__init__(pool)
        self._main, self._window = pool, window
        self._own_ring = _least_ring(window, prefill_tokens)
        self._largest_ring = _ring_pages(window, prefill_tokens)
        self._rings: dict[Stem, int] = {}
        self.longest_catch_up = self._longest_span(self._own_ring)
        self._advancing: list[Stem] = []

    def _stem_ring(self, free_pages: int, tokens: int) -> int:
        """A quarter of what a sequence of that many tokens leaves of the free main pages."""
        blocks = (free_pages - pages_for(tokens) - 1) // self._main.block_pages
        return max(min(self._largest_ring, blocks // 4), self._own_ring)

    def _ring_now(self, group: SequenceGroup) -> int:
        tokens = len(group.prompt) + group.waiting[0].drawn
        return self._stem_ring(self.pool.free * self._main.block_pages, tokens)

    def _longest_span(self, ring: int) -> int:
        return (ring - _SLACK_PAGES) * PAGE_SIZE - self._window

    def _first_needed(self, position: int) -> int:
        return max(position - self._window + 1, 0) // PAGE_SIZE

    def _trim(self, pages: list[int], needed_from: int) -> None:
        start = end = min(max(needed_from, 0), len(pages))
        while start and pages[start - 1] != _GONE:
            start -= 1
        self.pool.release(pages[start:end])
        pages[start:end] = [_GONE] * (end - start)

    def _take_ring(self, count: int, size: int) -> list[int]:
        ring = [self.pool.take() for _ in range(min(count, size))]
        repeats = [ring[index % size] for index in range(len(ring), count)]
        self.pool.hold(repeats)
        return ring + repeats

    def begin_step(self) -> None:
        while self._advancing:
            stem = self._advancing.pop()
            self._trim(self.held.get(stem, []), self._first_needed(stem.computed))

    def usable_prefix(self, digests: list[bytes]) -> int:
        usable = last_missing = 0
        for count, digest in enumerate(digests, 1):
            if not self.pool.find([digest]):
                last_missing = count
            if last_missing <= self._first_needed(count * PAGE_SIZE):
                usable = count
        return usable

    def _cached(self, group: SequenceGroup, stem: Stem) -> list[int]:
        first, end = self._first_needed(stem.computed), stem.computed // PAGE_SIZE
        return self.pool.find(group.digests[first:end])

    def most_blocks(self, stem_length: int, beams: int, own_pages: int) -> int:
        stem_pages = min(pages_for(stem_length), self._stem_ring(self._main.total, stem_length))
        return stem_pages + beams * min(own_pages, self._own_ring + 1)

    def blocks_needed(self, group: SequenceGroup, stem: Stem, own: list[int], headroom: int) -> int:
        pages = sum(min(count, self._own_ring + 1) for count in own)
        if stem is not group.stem:
            pages += min(pages_for(stem.length - stem.computed), self._ring_now(group))
            pages += self.pool.count_unheld(self._cached(group, stem))
        return pages + headroom

    def place_stem(self, group: SequenceGroup, stem: Stem, matched: int) -> None:
        cached = self._cached(group, stem)
        self._rings[stem] = ring = self._ring_now(group)
        self.pool.hold(cached)
        self.held[stem] = [_GONE] * self._first_needed(stem.computed) + cached
        self.held[stem] += self._take_ring(pages_for(stem.length) - len(self.held[stem]), ring)

    def start(self, group: SequenceGroup, stem: Stem, sequence: Sequence, takes_tail: bool) -> None:
        # The first page stays out of the ring: the stem's last tokens may be in it.
        self.held[sequence] = self.held[stem][-1:] if takes_tail else [self.pool.take()]
        if takes_tail:
            self.pool.hold(self.held[sequence])
        self.held[sequence] += self._take_ring(len(sequence.pages) - 1, self._own_ring)

    def make_way(self, group: SequenceGroup, stem: Stem, sequence: Sequence) -> int:
        needed_from = self._first_needed(sequence.computed)
        self._trim(self.held[sequence], needed_from - stem.first_own_page)
        # Where there are other sequences, one may have to start again from the stem's end.
        if group.size == 1 and stem.computed == stem.length:
            self._trim(self.held[stem], needed_from)
        return 1

    def grow(self, sequence: Sequence) -> None:
        self.held[sequence].append(self.pool.take())

    def chunk_end(self, stem: Stem, end: int) -> int:
        return min(end, stem.computed + self._longest_span(self._rings[stem]))

    def add_span(
        self, plan: ForwardPlan, group: SequenceGroup, stem: Stem, own: Sequence | None, span: range
    ) -> None:
        first, end = span.start // PAGE_SIZE, pages_for(span.stop)
        if own is not None:
            plan.window_pages += self.held[own][
                first - stem.first_own_page : end - stem.first_own_page
            ]
            return
        plan.window_pages += self.held[stem][first:end]
        self._advancing.append(stem)
        if group.digests:
            # Only the ring's last turn is never written over.
            lasting = slice(
                max(first, len(self.held[stem]) - self._rings[stem]), span.stop // PAGE_SIZE
            )
            self.pool.publish(self.held[stem][lasting], group.digests[lasting])

    def release(self, holder: Stem | Sequence) -> None:
        super().release(holder)
        if isinstance(holder, Stem):
            del self._rings[holder]

    def row_pages(self, stem: Stem) -> list[int]:
        return [max(page, 0) for page in self.held[stem]]

    def publish(self, sequence: Sequence, digests: list[bytes]) -> None:
        # Pages just past the whole ones may have been written too, by a draft or a last token.
        for index in range(max(len(digests) + 2 - self._own_ring, 0), len(digests)):
            if self.held[sequence][index] != _GONE:
                self.pool.publish([self.held[sequence][index]], [digests[index]])
