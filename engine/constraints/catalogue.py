"""`choice`: a trie over each option's own tokens.

An option's path is a string with one character a token id. In the sorted list of paths, a node
of the trie is the range that shares a prefix, so the trie itself takes no memory.
"""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from prong.engine.constraints.constraint import FIELD, structure_error
from prong.engine.text.tokenizer import Tokenizer
from prong.engine.token_mask import TokenMask, mask_of, mask_words

# Between batches, other threads get the GIL.
_ENCODE_BATCH = 1024
_CACHED_MASKS = 256
# A node with fewer options is as quick to walk again, and would evict the wide ones.
_CACHED_NODE_OPTIONS = 32


class Catalogue:
    def __init__(
        self, tokenizer: Tokenizer, options: Sequence[str], non_text_ids: frozenset[int]
    ) -> None:
        if not options:
            raise structure_error("choice is empty; list at least one option")
        paths: list[str] = []
        for first in range(0, len(options), _ENCODE_BATCH):
            batch = options[first : first + _ENCODE_BATCH]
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
        self.paths = sorted(set(paths))
        self.most_tokens = max(map(len, self.paths))
        self.next_tokens = partial(_next_tokens, self.paths, tokenizer.vocab_size)
        self.cached_next_tokens = lru_cache(_CACHED_MASKS)(self.next_tokens)
        self.estimated_bytes = (
            sum(map(sys.getsizeof, paths))
            + sum(map(sys.getsizeof, options))
            + _CACHED_MASKS * mask_words(tokenizer.vocab_size) * 4
        )

    def start(self, field: str) -> "CatalogueConstraint":
        return CatalogueConstraint(self, "", 0, len(self.paths))


@dataclass(slots=True, eq=False, repr=False)
class CatalogueConstraint:
    _catalogue: Catalogue
    _taken: str
    _start: int
    _end: int

    @property
    def most_tokens(self) -> int:
        """Of the longest option."""
        return self._catalogue.most_tokens

    def fork(self) -> "CatalogueConstraint":
        return CatalogueConstraint(self._catalogue, self._taken, self._start, self._end)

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


def _next_tokens(paths: list[str], vocab_size: int, taken: str, start: int, end: int) -> TokenMask:
    ids = []
    while start < end:
        ids.append(ord(paths[start][len(taken)]))
        start = bisect_left(paths, taken + chr(ids[-1] + 1), start, end)
    return mask_of(ids, vocab_size)
