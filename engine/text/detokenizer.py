"""The text of one choice, a token at a time."""

from codecs import utf_8_decode
from collections.abc import Sequence
from dataclasses import dataclass

from ..request import ContentStops
from ..token_mask import TokenMask
from .content_stops import ContentWatch
from .matching import MatchState
from .stops import Stops
from .token_search import NOT_TEXT
from .tokenizer import Tokenizer
from .vocabulary import Vocabulary

_MAX_UNFINISHED_BYTES = 3


@dataclass(slots=True, eq=False, repr=False)
class Detokenizer:
    """One sequence's incremental detokenizer, which also matches its stop strings."""

    _vocabulary: Vocabulary
    _skipped_ids: frozenset[int]
    _stops: Stops | None
    _include_stop: bool
    _match_state: MatchState | None
    # The first bytes of a character whose last have not come.
    _unfinished: bytes
    # True until the first visible byte of prompt and output together.
    _strip_space: bool
    _watch: ContentWatch | None
    # What could begin a stop, with NOT_TEXT for each character of a skipped token.
    _held: str = ""
    stop_reason: str | None = None

    @classmethod
    def start(
        cls,
        tokenizer: Tokenizer,
        *,
        stops: tuple[str, ...],
        skip_special_tokens: bool,
        include_stop: bool,
        content_stops: ContentStops | None = None,
    ) -> "Detokenizer":
        """A detokenizer with no prompt before it."""
        vocabulary = tokenizer.vocabulary
        skipped_ids = tokenizer.special_ids if skip_special_tokens else frozenset()
        shared_stops = Stops(tokenizer, stops, skipped_ids) if stops else None
        return cls(
            vocabulary,
            skipped_ids,
            shared_stops,
            include_stop,
            shared_stops.start if shared_stops else None,
            b"",
            vocabulary.strips_first_space,
            ContentWatch.start(content_stops) if content_stops else None,
        )

    def after(self, prompt_ids: Sequence[int], afresh: bool = False) -> "Detokenizer":
        """A fork that follows a prompt. `afresh`: it will not finish a character left open."""
        tail = b""
        for token_id in reversed(prompt_ids):
            if token_id not in self._skipped_ids:
                tail = self._vocabulary[token_id] + tail
            if len(tail) >= _MAX_UNFINISHED_BYTES:
                break
        _, finished = utf_8_decode(tail, "replace", False)
        text = self.fork()
        text._unfinished = b"" if afresh else tail[finished:]
        text._strip_space &= not tail
        return text

    def fork(self) -> "Detokenizer":
        return Detokenizer(
            self._vocabulary,
            self._skipped_ids,
            self._stops,
            self._include_stop,
            self._match_state,
            self._unfinished,
            self._strip_space,
            self._watch and self._watch.fork(),
            self._held,
            self.stop_reason,
        )

    @property
    def has_stops(self) -> bool:
        return self._stops is not None or self._watch is not None

    def push_all(self, token_ids: list[int]) -> str:
        """The text that these tokens release, in a choice that has no stops."""
        if not self._skipped_ids.isdisjoint(token_ids):
            token_ids = [each for each in token_ids if each not in self._skipped_ids]
        return self._whole_characters(b"".join(map(self._vocabulary.__getitem__, token_ids)))

    def push(self, token_id: int, may_stop: bool) -> str:
        """Returns the text that this token releases. Without `may_stop`, no stop fires."""
        text = self._decode(token_id, may_stop)
        if self._watch is not None and self.stop_reason is None:
            self.stop_reason = self._watch.push(text, may_stop)
        return text

    def _decode(self, token_id: int, may_stop: bool) -> str:
        data = self._vocabulary[token_id]
        if token_id in self._skipped_ids:
            if self._match_state is None:
                return ""
            text, _ = utf_8_decode(data, "replace", False)
            return self._release(self._match_state, text, NOT_TEXT * len(text), may_stop)
        text = self._whole_characters(data)
        if self._match_state is None:
            return text
        return self._release(self._match_state, text, text, may_stop)

    def _whole_characters(self, data: bytes) -> str:
        if self._strip_space and data:
            self._strip_space = False
            data = data.removeprefix(b" ")
        data = self._unfinished + data
        text, finished = utf_8_decode(data, "replace", False)
        self._unfinished = data[finished:]
        return text

    def flush(self) -> str:
        """What is still held when the choice ends."""
        text = self._held.replace(NOT_TEXT, "") + self._unfinished.decode(errors="replace")
        self._held, self._unfinished = "", b""
        return text

    def stopping_tokens(self) -> TokenMask | None:
        """The ids whose push would complete a stop now; None for a choice with no stops."""
        if self._stops is None or self._match_state is None:
            return None
        return self._stops.completing_tokens(self._match_state, self._unfinished, self._strip_space)

    def _release(self, state: MatchState, text: str, shown: str, may_stop: bool) -> str:
        state, stop_end = state.scan(text) if may_stop else (state.after(text), 0)
        self._match_state = state
        held = self._held + shown
        if stop_end and (stop := state.match):
            before = held[: len(self._held) + stop_end - len(stop)].replace(NOT_TEXT, "")
            self.stop_reason = stop
            self._held, self._unfinished = "", b""
            return before + stop if self._include_stop else before
        released = len(held) - state.open_length
        self._held = held[released:]
        return held[:released].replace(NOT_TEXT, "")
