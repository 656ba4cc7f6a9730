"""Tokens that are ruled out by those before them: the ends of bad words and of repeated n-grams."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..text.token_search import prefix_range


class BadWords:
    """Token sequences that may not be said. Here a sequence is a string, one character a token."""

    def __init__(self, spellings: Iterable[tuple[int, ...]]) -> None:
        # By the tokens that lead up to them, the latest first.
        self._last_tokens: dict[str, list[int]] = {}
        for *start, last in spellings:
            self._last_tokens.setdefault("".join(map(chr, reversed(start))), []).append(last)
        self.single_tokens = frozenset(self._last_tokens.pop("", ()))
        self._starts = sorted(self._last_tokens)
        self.has_longer = bool(self._starts)

    def ends_after(self, output_ids: list[int]) -> list[int]:
        banned: list[int] = []
        latest, low, high = "", 0, len(self._starts)
        for token in reversed(output_ids):
            latest += chr(token)
            low, high = prefix_range(self._starts, latest, low, high)
            if low == high:
                break
            banned += self._last_tokens.get(latest, ())
        return banned


def ngram_ends(history: NDArray[np.int32], size: int) -> list[int]:
    """The tokens that would repeat a run of `size` in `history`."""
    ends = np.arange(size - 1, len(history))
    for back in range(1, size):
        if not len(ends):
            break
        ends = ends[history[ends - back] == history[-back]]
        # In a text that repeats itself few places drop out, but few tokens follow them, and one
        # search for each of those is quicker than going further back.
        if back % 8 == 0 and len(tokens := np.flatnonzero(np.bincount(history[ends]))) <= back:
            text = history.tobytes().decode("utf-32-le", "surrogatepass")
            return [token for token in tokens.tolist() if text[1 - size :] + chr(token) in text]
    return history[ends].tolist()
