"""`choice`: a trie over each option's own tokens.

An option's path is a string with one character a token id. In the sorted list of paths, a node
of the trie is the range that shares a prefix, so the trie itself takes no memory.
"""

import heapq
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby

from ..request import Tick, go_on
from ..text.tokenizer import Tokenizer
from ..token_mask import TokenMask, mask_of, mask_words
from .constraint import FIELD, structure_error

# Work is done in parts of these sizes. Between them, other threads get the GIL.
_ENCODED_OPTIONS, _ENCODED_CHARS, _SORTED_PATHS = 1024, 65_536, 16_384
_CACHED_MASKS = 256
# A node with fewer options is as quick to walk again, and would evict the wide ones.
_CACHED_NODE_OPTIONS = 32


class Catalogue:
    """A compiled `choice`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: Sequence[str],
        non_text_ids: frozenset[int],
        tick: Tick = go_on,
    ) -> None:
        if not options:
            raise structure_error("choice is empty; list at least one option")
        self.estimated_bytes = _CACHED_MASKS * mask_words(tokenizer.vocab_size) * 4
        self.most_tokens = 0
        paths: list[str] = []
        for batch in _batches(options):
            tick()
            for option, ids in zip(batch, tokenizer.encode_verbatim(batch, FIELD), strict=True):
                if (
                    b"".join(map(tokenizer.token_bytes, ids)) != option.encode()
                    or not non_text_ids.isdisjoint(ids)
                    or (ids and max(ids) >= tokenizer.vocab_size)
                ):
                    raise structure_error(
                        f"this model's tokens cannot spell choice[{len(paths)}]; leave it out"
                    )
                paths.append("".join(map(chr, ids)))
                self.most_tokens = max(self.most_tokens, len(ids))
                self.estimated_bytes += sys.getsizeof(option) + sys.getsizeof(paths[-1])
        starts = range(0, len(paths), _SORTED_PATHS)
        runs = [sorted(paths[start : start + _SORTED_PATHS]) for start in starts]
        self.paths = [path for path, _ in groupby(heapq.merge(*runs))]
        self.next_tokens = partial(_next_tokens, self.paths, tokenizer.vocab_size)
        self.cached_next_tokens = lru_cache(_CACHED_MASKS)(self.next_tokens)

    def start(self, field: str) -> "CatalogueConstraint":
        return CatalogueConstraint(self, "", 0, len(self.paths))


@dataclass(slots=True, eq=False, repr=False)
class CatalogueConstraint:
    """One sequence's node in a catalogue: the range of options that its tokens still fit."""

    _catalogue: Catalogue
    _taken: str
    _start: int
    _end: int

    @property
    def most_tokens(self) -> int:
        """The number of tokens in the longest option."""
        return self._catalogue.most_tokens

    def fork(self) -> "CatalogueConstraint":
        return CatalogueConstraint(self._catalogue, self._taken, self._start, self._end)

    trial = fork

    def advance(self, token_id: int) -> None:
        paths = self._catalogue.paths
        taken = self._taken + chr(token_id)
        start = bisect_left(paths, taken, self._start, self._end)
        end = bisect_left(paths, self._taken + chr(token_id + 1), start, self._end)
        if start == end:
            raise structure_error("a token was chosen that continues no option")
        self._taken, self._start, self._end = taken, start, end

    def allowed(self) -> TokenMask:
        is_wide = self._end - self._start >= _CACHED_NODE_OPTIONS
        find = self._catalogue.cached_next_tokens if is_wide else self._catalogue.next_tokens
        return find(self._taken, self._start + self.is_complete(), self._end)

    def is_complete(self) -> bool:
        return len(self._catalogue.paths[self._start]) == len(self._taken)


def _batches(options: Sequence[str]) -> Iterator[list[str]]:
    batch, chars = [], 0
    for option in options:
        batch.append(option)
        if (chars := chars + len(option)) >= _ENCODED_CHARS or len(batch) == _ENCODED_OPTIONS:
            yield batch
            batch, chars = [], 0
    yield batch


def _next_tokens(paths: list[str], vocab_size: int, taken: str, start: int, end: int) -> TokenMask:
    ids = []
    while start < end:
        ids.append(ord(paths[start][len(taken)]))
        start = bisect_left(paths, taken + chr(ids[-1] + 1), start, end)
    return mask_of(ids, vocab_size)
