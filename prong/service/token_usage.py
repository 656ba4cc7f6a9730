"""A call's counts of tokens, as the APIs report them and as its line in the log does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from prong.engine.request import ChoiceDelta

if TYPE_CHECKING:
    from prong.chat_formats import ChatFormat
    from prong.engine.search.prepared_request import PreparedRequest
    from prong.engine.text.tokenizer import Tokenizer

# Enough of the prompt's end to show whether the template has opened a reasoning block.
_TAIL_TOKENS = 32


class TokenUsage:
    """Counts a call's tokens from its deltas. A prompt counts once, however many choices it has."""

    def __init__(self, requests: Sequence[PreparedRequest]) -> None:
        self.prompt = sum(len(request.prompt) for request in requests)
        self.output = self.reasoning = 0
        self._n = requests[0].params.n
        self._cached: dict[int, int] = {}

    @property
    def cached(self) -> int:
        return sum(self._cached.values())

    def add(self, delta: ChoiceDelta) -> None:
        self.output += len(delta.token_ids)
        if delta.cached_tokens:
            self._cached[delta.index // self._n] = delta.cached_tokens


class ChatUsage(TokenUsage):
    """Also counts the reasoning block that begins each reply, its markers included."""

    def __init__(
        self, requests: Sequence[PreparedRequest], tokenizer: Tokenizer, chat_format: ChatFormat
    ) -> None:
        super().__init__(requests)
        # Those of the choices that may still be reasoning.
        self._blocks: dict[int, _Block] = {}
        if syntax := chat_format.reasoning:
            tail = tokenizer.decode(requests[0].prompt.token_ids[-_TAIL_TOKENS:])
            markers = syntax.opener.encode(), syntax.closer.encode()
            for index in range(self._n):
                is_open = syntax.is_open_after(tail)
                self._blocks[index] = _Block(tokenizer.token_bytes, *markers, is_open)

    def add(self, delta: ChoiceDelta) -> None:
        super().add(delta)
        if block := self._blocks.get(delta.index):
            self.reasoning += block.count(delta.token_ids)
            if block.is_over:
                del self._blocks[delta.index]


class _Block:
    """Finds one reply's reasoning in its tokens, however they spell the markers."""

    def __init__(
        self, token_bytes: Callable[[int], bytes], opener: bytes, closer: bytes, is_open: bool
    ) -> None:
        self._bytes, self._opener, self._closer = token_bytes, opener, closer
        self._is_open, self.is_over = is_open, False
        # The last bytes, which may begin a marker, and the tokens that are not yet counted.
        self._held, self._uncounted = b"", 0

    def count(self, token_ids: list[int]) -> int:
        """How many more tokens are now known to be reasoning."""
        if self._is_open:
            text = self._held + b"".join(map(self._bytes, token_ids))
            if self._closer not in text:
                self._held = text[-len(self._closer) :]
                return len(token_ids)
        for token in token_ids:
            self._uncounted += 1
            self._read(self._bytes(token))
            if self.is_over:
                break
        counted = self._uncounted if self._is_open else 0
        self._uncounted -= counted
        return counted

    def _read(self, data: bytes) -> None:
        text = self._held + data
        if not self._is_open:
            self._held = text = text.lstrip()
            self._is_open = text.startswith(self._opener)
            self.is_over = not (self._is_open or self._opener.startswith(text))
        if self._is_open:
            self._held, self.is_over = text[-len(self._closer) :], self._closer in text
