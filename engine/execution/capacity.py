"""The sizes of a runner's memory, and what they can hold."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from ..scheduling.pages import pages_for
from ..scheduling.recurrent_states import LEAST_STATES
from ..scheduling.sliding_window import SHORT_SPAN, least_pages, pages_for_jobs

_USUAL_LENGTH = 2048


def most_that_fit(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count from 1 to `limit` that fits, or 0."""
    if limit > 0 and fits(limit):
        return limit
    return bisect.bisect_left(range(1, limit), True, key=lambda count: not fits(count))


@dataclass(frozen=True)
class Capacity:
    """The sizes of a runner's memory, which bound what a step and the cache can hold."""

    # The whole pool, counted in pages.
    pages: int
    rows: int
    context: int
    prefill_tokens: int
    # How many rows of logits exist at once.
    draws: int = 256
    partials: int = 8192
    # Attention folds its keys in segments of this length: changing it changes the bits.
    segment: int = 512
    # The pages whose memory a window page or a recurrent state takes. 0: there are neither.
    block_pages: int = 0
    # The window of the layers that have window pages. With 0, every layer keeps every position.
    window: int = 0

    @property
    def tokens(self) -> int:
        return self.prefill_tokens + self.rows

    @property
    def longest_chunk(self) -> int:
        """The most tokens of one prompt that some step is sure to have room for."""
        return min(self.prefill_tokens, SHORT_SPAN) if self.window else self.prefill_tokens

    @property
    def blocks(self) -> int:
        return self.block_pages and self.pages // self.block_pages

    @property
    def has_states(self) -> bool:
        return bool(self.block_pages) and not self.window

    @property
    def least_blocks(self) -> int:
        """What a job needs beside its pages, to run alone up to the end of the context."""
        if self.window:
            return least_pages(self.window, self.prefill_tokens, self.context)
        return LEAST_STATES * self.has_states

    def holding(self, pages: int, blocks: int) -> Self:
        """With the smallest pool that holds so many pages, and so many blocks beside them."""
        size = self.block_pages
        return replace(self, pages=(-(-pages // size) + blocks) * size if size else pages)

    def jobs_at_once(self, tokens: int) -> int:
        """How many sequences of that length can run together, if they have nothing in common."""

        def fit(jobs: int) -> bool:
            blocks = jobs
            if self.window:
                blocks = pages_for_jobs(self.window, self.prefill_tokens, jobs, tokens)
            # Admission leaves a page for each that is running.
            return self.holding(jobs * (pages_for(tokens) + 1) - 1, blocks).pages <= self.pages

        return most_that_fit(self.rows, fit)

    def describe_room(self, tokens: int = _USUAL_LENGTH) -> str:
        """In words, how many jobs of that length run at once."""
        tokens = min(tokens, self.context)
        jobs = self.jobs_at_once(tokens)
        return f"{jobs:,} job{'s' * (jobs != 1)} of {tokens:,} tokens"
