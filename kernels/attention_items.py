"""Cuts a step's attention into the items that the kernel's programs take."""

import bisect

import numpy as np
from numpy.typing import NDArray

from .tables import ITEM, Records

Integers = NDArray[np.integer]

# A longer span fills the card with tiles of queries; a shorter one is split along its keys.
LONGEST_SPLIT_SPAN = 64
_ALL = 2**30


def plan_items(
    tokens: Records,
    span_sizes: Integers,
    span_shared: Integers,
    tile_tokens: int,
    segment: int,
    most_partials: int,
    window: int = 0,
) -> Records:
    """Returns the items, and fills in the tokens' partials.

    A span is a run of one row's tokens. `span_shared` counts the leading positions whose keys
    are those of the span before it. An item has at most `tile_tokens` tokens. With a `window`,
    a token has no item for the segments before it.
    """
    split = np.repeat(span_sizes <= LONGEST_SPLIT_SPAN, span_sizes)
    segments = np.where(split, tokens["position"] // segment + 1, 1)
    lead = _leading_segments(segments, most_partials)
    partials = np.maximum(segments - lead, 0) + 1
    stored = np.where(partials > 1, partials, 0)
    tokens["partials"] = partials
    tokens["first_partial"] = np.cumsum(stored) - stored

    # Whole segments that a token shares with the one before it.
    shared = np.full(len(tokens), _ALL)
    span_starts = np.cumsum(span_sizes) - span_sizes
    joins = split[span_starts] & split[span_starts - 1]
    shared[span_starts] = np.where(joins, span_shared // segment, 0)

    # One pair for each partial of each token, ordered so that those of one segment are adjacent.
    token = np.repeat(np.arange(len(tokens)), partials)
    partial = np.arange(len(token)) - np.repeat(np.cumsum(partials) - partials, partials)
    order = np.argsort(partial.astype(np.uint16), kind="stable")
    if window:
        oldest = np.where(split, tokens["position"] - window + 1, 0)
        order = order[((lead + partial) * segment > oldest[token])[order]]
    token, partial = token[order], partial[order]
    continues = np.zeros(len(token), np.bool_)
    continues[1:] = (token[1:] == token[:-1] + 1) & (partial[1:] == partial[:-1])
    continues &= shared[token] >= lead + partial
    index = np.arange(len(token))
    in_run = index - np.maximum.accumulate(np.where(continues, 0, index))
    starts = np.flatnonzero(in_run % tile_tokens == 0)

    first, partial = token[starts], partial[starts]
    items = np.empty(len(starts), ITEM)
    items["first_token"] = first
    items["tokens"] = np.diff(starts, append=len(token))
    items["partial"] = partial
    items["key_start"] = np.where(partial > 0, (lead + partial - 1) * segment, 0)
    items["key_end"] = np.where(split[first], (lead + partial) * segment, _ALL)
    # The longest first, so that no long item starts last.
    keys = np.minimum(items["key_end"], tokens["position"][first]) - items["key_start"]
    return items[np.argsort(-keys)]


def window_section(items: Records) -> list[Records]:
    """Sliding-window layers' own items, which follow the tokens in the table."""
    return [np.array([len(items)], np.int32), items]


def _leading_segments(segments: Integers, most_partials: int) -> int:
    """The fewest segments that a token's first item must fold itself for the rest to fit."""

    def fits(lead: int) -> bool:
        return (segments[segments > lead] - lead + 1).sum() <= most_partials

    return 1 if fits(1) else bisect.bisect_left(range(segments.max() + 1), True, 1, key=fits)
