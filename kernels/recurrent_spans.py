"""A step's spans, as recurrent layers read them: runs of one row's tokens, from state to state.

In the table they follow the tokens: a count of spans and one of pieces, then those records.
No span reads a slot that another writes, but a span may end in the slot that it starts from.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from .tables import PIECE, SPAN, TOKEN, Records, extra_at, offsets, token_record, words

# The convolution takes a span this many tokens at a time.
PIECE_TOKENS = 16

(
    FIRST_TOKEN, TOKENS, ROW, POSITION, INHERITS, SOURCE, TARGET, CHECKPOINT_AFTER, CHECKPOINT,
    GUESSED,
) = offsets(SPAN, *SPAN.names or ())  # fmt: skip
OF_SPAN, OFFSET = offsets(PIECE, "span", "offset")
SPAN_WORDS, PIECE_WORDS = tl.constexpr(words(SPAN)), tl.constexpr(words(PIECE))


def most_span_words(tokens: int) -> int:
    return 2 + tokens * (words(SPAN) + words(PIECE))


def span_section(spans: Records) -> list[Records]:
    """The spans' part of the table. The longest go first, so that no long span starts last."""
    spans = spans[np.argsort(-spans["tokens"])]
    counts = -(-spans["tokens"] // PIECE_TOKENS)
    pieces = np.empty(counts.sum(), PIECE)
    pieces["span"] = np.repeat(np.arange(len(spans)), counts)
    in_span = np.arange(len(pieces)) - np.repeat(np.cumsum(counts) - counts, counts)
    pieces["offset"] = in_span * PIECE_TOKENS
    return [np.array([len(spans), len(pieces)], np.int32), spans, pieces]


@triton.jit
def find_spans(table):
    """The first span and how many there are, and the same for pieces."""
    tokens = tl.load(table)
    counts = token_record(table, tokens)
    spans, pieces = tl.load(counts, tokens > 0, 0), tl.load(counts + 1, tokens > 0, 0)
    return counts + 2, spans, counts + 2 + spans * SPAN_WORDS, pieces


@triton.jit
def source_slot(span, side_table, context):
    """The slot of the state that a span starts from. Negative for the empty state."""
    before = tl.load(span + ROW).to(tl.int64) * context + tl.load(span + POSITION) - 1
    inherits = tl.load(span + INHERITS) != 0
    return tl.where(inherits, tl.load(side_table + before, inherits, 0), tl.load(span + SOURCE))


class Span(NamedTuple):
    """A span, as the twins read it."""

    tokens: slice
    # None for the empty state.
    source: int | None
    # A slot to write, and after how many of the span's tokens. The last is the target,
    # after which only guesses are left.
    stops: list[tuple[int, int]]


def read_spans(table: Tensor, side_table: Tensor) -> Iterator[Span]:
    """The table's spans, for the twins."""
    data, slots = table.numpy(), side_table.numpy()
    at = extra_at(TOKEN, data[0])
    for record in data[at + 2 :][: data[at] * words(SPAN)].view(SPAN).tolist():
        first, count, row, position, inherits, source, target, after, checkpoint, guessed = record
        source = int(slots[row, position - 1]) if inherits else source
        stops = [(checkpoint, after)] * (after > 0) + [(target, count - guessed)]
        yield Span(slice(first, first + count), None if source < 0 else source, stops)
