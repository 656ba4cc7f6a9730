"""Pages for the sliding-window layers, which are given up as they leave the window."""

from ..plan import PAGE_SIZE, ForwardPlan
from .cache_group import CacheGroup
from .pages import pages_for
from .sequence_group import Sequence, SequenceGroup, Stem

_GONE = -1
# What a row may compute in one step, however small the pool.
_SHORT_SPAN = 512
# A span's first page may be partly before its window, and a draft may follow it.
_SLACK_PAGES = 2


def _ring_pages(window: int, span: int) -> int:
    """The most pages that a row reads and writes in a step that computes that many tokens."""
    return pages_for(window + span) + _SLACK_PAGES


def least_pages(window: int, prefill_tokens: int, context: int) -> int:
    """For one sequence at its worst: a cached window, its stem's ring, and a ring of its own."""
    rings = 2 * _ring_pages(window, min(prefill_tokens, _SHORT_SPAN))
    return min(pages_for(window) + rings, pages_for(context)) + 1


class SlidingWindowCache(CacheGroup):
    """The sliding-window layers' pages: one for each of a holder's main pages. A long run of tokens
    still to be computed goes round a ring, whose pages are held each time that they are listed."""

    def __init__(self, pages: int, window: int, prefill_tokens: int) -> None:
        super().__init__(pages)
        self._window = window
        self._own_ring = _ring_pages(window, min(prefill_tokens, _SHORT_SPAN))
        self._stem_ring = max(min(_ring_pages(window, prefill_tokens), pages // 4), self._own_ring)
        self.longest_catch_up = self._longest_span(self._own_ring)
        self._advancing: list[Stem] = []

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

    def most_own_pages(self, stem_length: int, beams: int) -> int:
        stem_pages = min(pages_for(stem_length), pages_for(self._window) + self._stem_ring)
        each = (self.pool.total - stem_pages) // beams
        return each if each <= self._own_ring else 2**31

    def has_room(self, group: SequenceGroup, stem: Stem, own: list[int], headroom: int) -> bool:
        pages = sum(min(count, self._own_ring + 1) for count in own)
        if stem is not group.stem:
            pages += min(pages_for(stem.length - stem.computed), self._stem_ring)
            pages += self.pool.count_unheld(self._cached(group, stem))
        return pages + headroom <= self.pool.free

    def place_stem(self, group: SequenceGroup, stem: Stem, matched: int) -> None:
        cached = self._cached(group, stem)
        self.pool.hold(cached)
        self.held[stem] = [_GONE] * self._first_needed(stem.computed) + cached
        self.held[stem] += self._take_ring(len(stem.pages) - len(self.held[stem]), self._stem_ring)

    def start(self, group: SequenceGroup, stem: Stem, sequence: Sequence, takes_tail: bool) -> None:
        # The first page stays out of the ring: the stem's last tokens may be in it.
        self.held[sequence] = self.held[stem][-1:] if takes_tail else [self.pool.take()]
        if takes_tail:
            self.pool.hold(self.held[sequence])
        self.held[sequence] += self._take_ring(len(sequence.pages) - 1, self._own_ring)

    def make_way(self, group: SequenceGroup, stem: Stem, sequence: Sequence) -> bool:
        needed_from = self._first_needed(sequence.computed)
        self._trim(self.held[sequence], needed_from - stem.first_own_page)
        # Where there are other sequences, one may have to start again from the stem's end.
        if group.size == 1 and stem.computed == stem.length:
            self._trim(self.held[stem], needed_from)
        return self.pool.free > 0

    def grow(self, sequence: Sequence) -> None:
        self.held[sequence].append(self.pool.take())

    def chunk_end(self, stem: Stem, end: int) -> int:
        return min(end, stem.computed + self._longest_span(self._stem_ring))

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
                max(first, len(self.held[stem]) - self._stem_ring), span.stop // PAGE_SIZE
            )
            self.pool.publish(self.held[stem][lasting], group.digests[lasting])

    def row_pages(self, stem: Stem) -> list[int]:
        return [max(page, 0) for page in self.held[stem]]

    def publish(self, sequence: Sequence, digests: list[bytes]) -> None:
        # Pages just past the whole ones may have been written too, by a draft or a last token.
        for index in range(max(len(digests) + 2 - self._own_ring, 0), len(digests)):
            if self.held[sequence][index] != _GONE:
                self.pool.publish([self.held[sequence][index]], [digests[index]])
