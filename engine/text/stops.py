"""A job's stop strings, and the tokens that would complete one."""

from codecs import utf_8_decode
from collections.abc import Iterable

import numpy as np

from ..token_mask import TokenMask, mask_of
from .matching import MatchState
from .token_search import NOT_TEXT
from .tokenizer import Tokenizer

_MOST_MASKS = 1024


class Stops:
    """A call's stop strings. All its choices share it, and so its masks."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Iterable[str], skipped_ids: frozenset[int]
    ) -> None:
        self.start = MatchState.start(stop for stop in stops if NOT_TEXT not in stop)
        self._tokenizer = tokenizer
        self._skipped_ids = skipped_ids
        self._masks: dict[tuple[str, bytes, bool], TokenMask] = {}

    def completing_tokens(
        self, state: MatchState, unfinished: bytes, strip_space: bool
    ) -> TokenMask:
        key = (state.matched, unfinished, strip_space)
        if key not in self._masks:
            if len(self._masks) > _MOST_MASKS:
                # The start's masks are slow to make, and every other is made from them.
                self._masks = {key: mask for key, mask in self._masks.items() if not key[0]}
            if unfinished:
                self._masks[key] = self._completing_inside_character(state, unfinished)
            else:
                self._fill_between_characters(state, strip_space)
        return self._masks[key]

    def _fill_between_characters(self, state: MatchState, strip_space: bool) -> None:
        """Each state's mask is that of its next shorter suffix, plus the ends of its own stops."""
        search = self._tokenizer.vocabulary.search(strip_space)
        shorter_mask = mask_of([], self._tokenizer.vocab_size)
        for suffix in reversed(list(state.suffixes())):
            key = (suffix.matched, b"", strip_space)
            if key not in self._masks:
                length = len(suffix.matched)
                find = search.starting_with if length else search.containing
                ids = {
                    token_id
                    for stop in suffix.patterns()
                    if 0 < len(stop) - length <= search.longest
                    for token_id in find(stop[length:])
                }
                self._masks[key] = shorter_mask | self._mask([*ids]) if ids else shorter_mask
            shorter_mask = self._masks[key]

    def _completing_inside_character(self, state: MatchState, unfinished: bytes) -> TokenMask:
        # Most tokens break the character, and then read as they do anywhere else.
        broken_state, stop_end = state.scan(unfinished.decode(errors="replace"))
        if stop_end:
            breaking = self._mask(np.arange(self._tokenizer.vocab_size))
        else:
            breaking = self.completing_tokens(broken_state, b"", False)

        others = [*self._tokenizer.vocabulary.search(False).continuing_ids, *self._skipped_ids]
        completing = []
        for token_id in others:
            before = b"" if token_id in self._skipped_ids else unfinished
            text, _ = utf_8_decode(before + self._tokenizer.token_bytes(token_id), "replace", False)
            if state.scan(text)[1]:
                completing.append(token_id)
        return breaking & ~self._mask(others) | self._mask(completing)

    def _mask(self, token_ids: list[int] | np.ndarray) -> TokenMask:
        return mask_of(token_ids, self._tokenizer.vocab_size)
