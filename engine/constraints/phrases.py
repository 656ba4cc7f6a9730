"""How far a beam's text has come towards its `force_words`.

Phrases are matched on bytes, held here as Latin-1 strings, so that any tokenisation counts.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from prong.engine.errors import RequestError
from prong.engine.text.matching import MatchState
from prong.engine.text.tokenizer import Tokenizer

ForceWords = tuple[tuple[str, ...], ...]


class _Phrases:
    """What all the beams of a job share. A set of requirements is a bit each."""

    def __init__(self, tokenizer: Tokenizer, force_words: ForceWords) -> None:
        if not all(phrases and all(phrases) for phrases in force_words):
            raise RequestError("force_words", "holds an empty phrase or list; leave it out")
        self.tokenizer = tokenizer
        self.force_words = force_words
        self.requirements: dict[str, int] = {}
        # For each phrase, its natural tokens by the number of its bytes that come before them.
        self._natural: dict[str, dict[int, list[int]]] = {}
        for index, phrases in enumerate(force_words):
            for phrase in phrases:
                natural = self._natural_tokens(phrase)
                key = phrase.encode().decode("latin-1")
                self._natural[key] = natural
                self.requirements[key] = self.requirements.get(key, 0) | 1 << index
        self.longest = max(map(len, self.requirements), default=0)
        self._progresses: dict[tuple[str, int], PhraseProgress] = {}

    def progress(self, state: MatchState, met: int) -> "PhraseProgress":
        key = (state.matched, met)
        if key not in self._progresses:
            self._progresses[key] = PhraseProgress(self, state, met)
        return self._progresses[key]

    def next_tokens(self, phrase: str, matched: int) -> list[int]:
        if natural := self._natural[phrase].get(matched):
            return natural
        # The text left the natural spelling: take the longest token that carries the phrase on.
        ids = self.tokenizer.vocabulary.ids_by_bytes
        rest = phrase[matched:].encode("latin-1")
        return [ids[rest[:end]] for end in range(len(rest), 0, -1) if rest[:end] in ids][:1]

    def _natural_tokens(self, phrase: str) -> dict[int, list[int]]:
        forms = [phrase] if phrase.startswith(" ") else [phrase, " " + phrase]
        natural: dict[int, list[int]] = {}
        for added, ids in enumerate(self.tokenizer.encode_verbatim(forms, "force_words")):
            starts = accumulate(map(len, map(self.tokenizer.token_bytes, ids)), initial=-added)
            for start, token_id in zip(starts, ids, strict=False):
                if token_id < self.tokenizer.vocab_size:
                    natural.setdefault(max(start, 0), []).append(token_id)
        return natural


class PhraseProgress:
    """Immutable. Beams at the same point share one instance, and what it has worked out."""

    def __init__(self, phrases: _Phrases, state: MatchState, met: int) -> None:
        self._phrases = phrases
        self._state = state
        self._met = met
        self._after: dict[int, PhraseProgress] = {}
        # How many requirements are met.
        self.stage = met.bit_count()
        self.complete = self.stage == len(phrases.force_words)
        # An unmet phrase is matched to less than `longest`, so a met requirement outranks it.
        partly_matched = next((matched for _, matched in self._partial_matches()), 0)
        self.bank = self.stage * phrases.longest + partly_matched

    @classmethod
    def start(cls, tokenizer: Tokenizer, force_words: ForceWords) -> "PhraseProgress":
        phrases = _Phrases(tokenizer, force_words)
        return phrases.progress(MatchState.start(phrases.requirements), 0)

    def after(self, token_id: int) -> "PhraseProgress":
        following = self._after.get(token_id)
        if following is None:
            following = self._after[token_id] = self._read(token_id)
        return following

    def advancing_tokens(self) -> tuple[int, ...]:
        """Tokens that raise the bank, by carrying an unmet phrase on or starting one afresh."""
        return self._advancing_tokens

    def is_met_by(self, text: str) -> bool:
        return all(any(phrase in text for phrase in group) for group in self._phrases.force_words)

    @cached_property
    def _advancing_tokens(self) -> tuple[int, ...]:
        candidates = dict.fromkeys(
            token_id
            for phrase, matched in self._partial_matches()
            for token_id in self._phrases.next_tokens(phrase, matched)
        )
        return tuple(each for each in candidates if self.after(each).bank > self.bank)

    def _partial_matches(self) -> Iterator[tuple[str, int]]:
        """Each unmet phrase with a count of its bytes that end the text, most first, down to 0."""
        for suffix in self._state.suffixes():
            for phrase in suffix.patterns():
                if self._phrases.requirements[phrase] & ~self._met:
                    yield phrase, len(suffix.matched)

    def _read(self, token_id: int) -> "PhraseProgress":
        tokenizer = self._phrases.tokenizer
        if self.complete or token_id in tokenizer.special_ids:
            return self
        state, met = self._state, self._met
        for char in tokenizer.token_bytes(token_id).decode("latin-1"):
            state = state[char]
            if state.match is not None:
                for suffix in state.suffixes():
                    met |= self._phrases.requirements.get(suffix.matched, 0)
        return self._phrases.progress(state, met)
