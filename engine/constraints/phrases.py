"""How far a beam's text has come towards its `force_words`.

Phrases are matched on bytes, held here as Latin-1 strings, so that any tokenisation counts.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property, reduce
from itertools import accumulate
from operator import or_
from weakref import WeakValueDictionary

from ..errors import RequestError
from ..request import Tick, go_on
from ..text.matching import MatchState
from ..text.tokenizer import Tokenizer

ForceWords = tuple[tuple[str, ...], ...]


class _Phrases:
    """What all the beams of a call share. A set of requirements is a bit each."""

    def __init__(self, tokenizer: Tokenizer, force_words: ForceWords, tick: Tick) -> None:
        if not all(phrases and all(phrases) for phrases in force_words):
            raise RequestError("force_words", "holds an empty phrase or list; leave it out")
        self.tokenizer = tokenizer
        self.force_words = force_words
        self.requirements: dict[str, int] = {}
        # For each phrase, how many of its bytes come before each natural token, and those tokens.
        self._natural: dict[str, tuple[array[int], array[int]]] = {}
        for index, phrases in enumerate(force_words):
            for phrase in phrases:
                tick()
                natural = self._natural_tokens(phrase)
                key = phrase.encode().decode("latin-1")
                self._natural[key] = natural
                self.requirements[key] = self.requirements.get(key, 0) | 1 << index
        self._longest = max(map(len, self.requirements), default=0)
        self._begun: dict[str, int] = {}
        # Only those that beams are at: there can be as many as there are sets of requirements.
        self._progresses = WeakValueDictionary[tuple[str, int], PhraseProgress]()

    def progress(self, state: MatchState, met: int) -> "PhraseProgress":
        if (progress := self._progresses.get((state.matched, met))) is None:
            progress = self._progresses[state.matched, met] = PhraseProgress(self, state, met)
        return progress

    def bank(self, state: MatchState, met: int) -> int:
        """Ranks texts by requirements met, then by the bytes of an unmet phrase that end them."""
        for suffix in state.suffixes():
            if self._requirements_begun(suffix) & ~met:
                break
        # An unmet phrase is matched to less than the longest, so a met requirement outranks it.
        return met.bit_count() * self._longest + len(suffix.matched)

    def read(self, state: MatchState, met: int, token_id: int) -> tuple[MatchState, int]:
        if token_id not in self.tokenizer.special_ids:
            for char in self.tokenizer.token_bytes(token_id).decode("latin-1"):
                state = state[char]
                if state.match is not None:
                    for suffix in state.suffixes():
                        met |= self.requirements.get(suffix.matched, 0)
        return state, met

    def next_tokens(self, phrase: str, matched: int) -> list[int]:
        starts, tokens = self._natural[phrase]
        if natural := tokens[bisect_left(starts, matched) : bisect_right(starts, matched)]:
            return natural.tolist()
        # The text left the natural spelling: take the longest token that carries the phrase on.
        ids = self.tokenizer.vocabulary.ids_by_bytes
        rest = phrase[matched : matched + self.tokenizer.max_token_chars].encode("latin-1")
        return [ids[rest[:end]] for end in range(len(rest), 0, -1) if rest[:end] in ids][:1]

    def _requirements_begun(self, state: MatchState) -> int:
        if state.matched not in self._begun:
            begun = (self.requirements[phrase] for phrase in state.patterns())
            self._begun[state.matched] = reduce(or_, begun, 0)
        return self._begun[state.matched]

    def _natural_tokens(self, phrase: str) -> "tuple[array[int], array[int]]":
        forms = [phrase] if phrase.startswith(" ") else [phrase, " " + phrase]
        natural = []
        for added, ids in enumerate(self.tokenizer.encode_verbatim(forms, "force_words")):
            starts = accumulate(map(len, map(self.tokenizer.token_bytes, ids)), initial=-added)
            for start, token_id in zip(starts, ids, strict=False):
                if token_id < self.tokenizer.vocab_size:
                    natural.append((max(start, 0), token_id))
        natural.sort()
        return array("i", [start for start, _ in natural]), array("i", [id_ for _, id_ in natural])


class PhraseProgress:
    """One text's progress. It is immutable, and beams at the same point share one instance."""

    def __init__(self, phrases: _Phrases, state: MatchState, met: int) -> None:
        self._phrases = phrases
        self._state = state
        self._met = met
        # How many requirements are met.
        self.stage = met.bit_count()
        self.complete = self.stage == len(phrases.force_words)
        self.bank = phrases.bank(state, met)

    @classmethod
    def start(
        cls, tokenizer: Tokenizer, force_words: ForceWords, tick: Tick = go_on
    ) -> "PhraseProgress":
        phrases = _Phrases(tokenizer, force_words, tick)
        # Their first use reads the whole vocabulary, which must not hold up a step.
        _ = tokenizer.vocabulary.ids_by_bytes, tokenizer.max_token_chars
        return phrases.progress(MatchState.start(phrases.requirements), 0)

    def after(self, token_id: int) -> "PhraseProgress":
        if self.complete:
            return self
        return self._phrases.progress(*self._phrases.read(self._state, self._met, token_id))

    def advancing_tokens(self) -> list[int]:
        """Tokens that raise the bank, by carrying an unmet phrase on or starting one afresh."""
        return self._advancing_tokens.tolist()

    def is_met_by(self, text: str) -> bool:
        return all(any(phrase in text for phrase in group) for group in self._phrases.force_words)

    @cached_property
    def _advancing_tokens(self) -> "array[int]":
        phrases, state, met = self._phrases, self._state, self._met
        candidates = dict.fromkeys(
            token_id
            for phrase, matched in self._partial_matches()
            for token_id in phrases.next_tokens(phrase, matched)
        )
        rising = (t for t in candidates if phrases.bank(*phrases.read(state, met, t)) > self.bank)
        return array("i", rising)

    def _partial_matches(self) -> Iterator[tuple[str, int]]:
        """Each unmet phrase with a count of its bytes that end the text, most first, down to 0."""
        for suffix in self._state.suffixes():
            for phrase in suffix.patterns():
                if self._phrases.requirements[phrase] & ~self._met:
                    yield phrase, len(suffix.matched)
