"""Cuts a step's attention into the items that the kernel's programs take."""

import bisect
import math

import numpy as np
from numpy.typing import NDArray

from .tables import ITEM, TOKEN, Records

Integers = NDArray[np.integer]

# A longer span fills the card with tiles of queries; a shorter one is split along its keys.
LONGEST_SPLIT_SPAN = 64
# Items fork at multiples of this, as every tile of keys that the kernel takes divides it.
KEY_TILE = 64
_ALL = 2**30


class ItemPlanner:
    """Plans the items of one kind of layer, step after step. The arguments are `plan_items`'.

    While each token is only one position further on, the items stay the same until one of them
    enters a new segment or, where keys are shared, a new tile. Until then they are used again.
    """

    def __init__(self, tile_tokens: int, segment: int, most_partials: int, window: int) -> None:
        self._settings = (tile_tokens, segment, most_partials, window)
        self._steps = 0
        self._key: list[bytes] = []
        self._tokens, self._items = np.empty(0, TOKEN), np.empty(0, ITEM)

    def plan(self, tokens: Records, span_sizes: Integers, span_shared: Integers) -> Records:
        _, segment, _, window = self._settings
        self._steps = (self._steps + 1) % _ALL
        positions = tokens["position"]
        grain = math.gcd(segment, KEY_TILE) if np.count_nonzero(span_shared) else segment
        newest = positions + tokens["ahead"]
        parts = [span_sizes, span_shared, positions - self._steps, newest // grain]
        if window:
            parts += [(positions - window) // grain, (positions - window + 1) // grain]
        if (key := [part.tobytes() for part in parts]) == self._key:
            tokens["partials"] = self._tokens["partials"]
            tokens["first_partial"] = self._tokens["first_partial"]
        else:
            self._items = plan_items(tokens, span_sizes, span_shared, *self._settings)
            self._key, self._tokens = key, tokens
        return self._items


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
    split = (span_sizes <= LONGEST_SPLIT_SPAN).repeat(span_sizes)
    newest = tokens["position"] + tokens["ahead"]
    segments = np.where(split, newest // segment + 1, 1)
    lead = _leading_segments(segments, most_partials)
    partials = np.maximum(segments - lead, 0) + 1
    stored = np.where(partials > 1, partials, 0)
    tokens["partials"] = partials
    tokens["first_partial"] = stored.cumsum() - stored

    # The positions, in whole tiles, that a token shares with the one before it.
    shared = np.full(len(tokens), _ALL)
    span_starts = span_sizes.cumsum() - span_sizes
    joins = split[span_starts] & split[span_starts - 1]
    shared[span_starts] = np.where(joins, span_shared // KEY_TILE * KEY_TILE, 0)

    # One pair for each partial of each token, ordered so that those of one segment are adjacent.
    token = np.arange(len(tokens)).repeat(partials)
    partial = np.arange(len(token)) - (partials.cumsum() - partials).repeat(partials)
    order = partial.astype(np.uint16).argsort(kind="stable")
    if window:
        oldest = np.where(split, tokens["position"] - window + 1, 0)
        order = order[((lead + partial) * segment > oldest[token])[order]]
    token, partial = token[order], partial[order]
    key_end = (lead + partial) * segment
    key_start = np.where(partial > 0, key_end - segment, 0)
    position = newest[token]

    # Where a pair's keys part from those of the pair before it.
    parting = np.minimum(shared[token], key_end)
    parting[:1] = 0
    parting[1:] *= (token[1:] == token[:-1] + 1) & (partial[1:] == partial[:-1])
    continues = parting == key_end
    fork, most_tokens = key_end, np.full(len(token), tile_tokens)
    forks = (parting > key_start) & ~continues & (key_end - key_start == segment)
    if forks.any():
        continues |= forks & _is_local_peak(parting)
        runs, run = np.flatnonzero(~continues), np.cumsum(~continues) - 1
        fork = np.maximum.reduceat(parting * continues, runs)[run]
        end = np.maximum.reduceat(position, runs)[run] + 1
        common_keys = fork - np.maximum(key_start, end - (window or _ALL))
        own_keys = np.minimum(key_end, end) - fork
        most_tokens = np.minimum(most_tokens, _most_forked_tokens(common_keys, own_keys))
    index = np.arange(len(token))
    in_run = index - np.maximum.accumulate(np.where(continues, 0, index))
    starts = np.flatnonzero(in_run % most_tokens == 0)

    first, counts = token[starts], np.append(starts[1:], len(token)) - starts
    is_split = split[first]
    items = np.empty(len(starts), ITEM)
    items["first_token"] = first
    items["tokens"] = counts
    items["partial"] = partial[starts]
    items["key_start"] = key_start = key_start[starts]
    items["key_end"] = key_end = np.where(is_split, key_end[starts], _ALL)
    items["fork"] = fork = np.where(is_split & (counts > 1), fork[starts], key_end)
    # The longest first, so that no long item starts last.
    end = np.minimum(key_end, position[starts] + 1)
    return items[(key_start - end - (counts - 1) * np.maximum(end - fork, 0)).argsort()]


def window_section(items: Records) -> list[Records]:
    """Sliding-window layers' own items, which follow the tokens in the table."""
    return [np.array([len(items)], np.int32), items]


def _is_local_peak(parting: Integers) -> NDArray[np.bool_]:
    """A token joins the neighbour with which it shares more, so a run has one fork."""
    padded = np.concatenate([[0], parting, [0]])
    return parting >= np.maximum(padded[:-2], padded[2:])


def _most_forked_tokens(common_keys: Integers, own_keys: Integers) -> Integers:
    """One program takes its tokens' own tiles in turn. With so many tokens, it takes under twice
    the tiles that one alone would, and under twice their own."""
    own_tiles = np.maximum(-(-own_keys // KEY_TILE), 1)
    return np.where(own_keys > 0, np.maximum(common_keys, 0) // KEY_TILE // own_tiles + 1, _ALL)


def _leading_segments(segments: Integers, most_partials: int) -> int:
    """The fewest segments that a token's first item must fold itself for the rest to fit."""

    def fits(lead: int) -> bool:
        return (segments[segments > lead] - lead + 1).sum() <= most_partials

    return 1 if fits(1) else bisect.bisect_left(range(segments.max() + 1), True, 1, key=fits)
