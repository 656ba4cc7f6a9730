"""Finding tokens by their text, with no Python loop over the vocabulary."""

from bisect import bisect_left, bisect_right
from codecs import utf_8_decode
from collections.abc import Iterator, Sequence
from itertools import accumulate

# A lone surrogate: decoding never yields one, so it can mark places in decoded text.
NOT_TEXT = "\ud800"


def prefix_range(ordered: Sequence[str], prefix: str, start: int, end: int) -> tuple[int, int]:
    """The part of a sorted range that begins with `prefix`."""
    start = bisect_left(ordered, prefix, start, end)
    return start, bisect_right(ordered, prefix, start, end, key=lambda text: text[: len(prefix)])


class TokenSearch:
    """An index of tokens by their text: the characters that each completes by itself."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        texts = [utf_8_decode(data, "replace", False)[0] for data in tokens]
        self._ids = sorted(range(len(texts)), key=texts.__getitem__)
        self._texts = [texts[token_id] for token_id in self._ids]
        self._joined = NOT_TEXT.join(self._texts)
        self._starts = list(accumulate((len(text) + 1 for text in self._texts), initial=0))
        self.longest = max(map(len, texts))
        # The tokens that can leave an unfinished character unbroken.
        self.continuing_ids = [
            token_id for token_id, data in enumerate(tokens) if not data or 0x80 <= data[0] < 0xC0
        ]

    def starting_with(self, text: str) -> list[int]:
        start, end = prefix_range(self._texts, text, 0, len(self._texts))
        return self._ids[start:end]

    def containing(self, text: str) -> Iterator[int]:
        found = self._joined.find(text) if len(text) <= self.longest else -1
        while found >= 0:
            following = bisect_right(self._starts, found)
            yield self._ids[following - 1]
            found = self._joined.find(text, self._starts[following])
