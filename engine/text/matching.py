"""Matching many strings at once in a growing text: Aho-Corasick, built only where text goes."""

from collections.abc import Iterable, Iterator

from .token_search import prefix_range


class MatchState(dict[str, "MatchState"]):
    """The longest end of the text that begins a pattern. `state[char]` is the next state."""

    __slots__ = ("_end", "_patterns", "_shorter", "_start", "match", "matched", "open_length")

    def __init__(
        self, patterns: list[str], matched: str, start: int, end: int, shorter: "MatchState | None"
    ) -> None:
        # The sorted patterns from `start` to `end` begin with `matched`.
        self._patterns, self._start, self._end = patterns, start, end
        self._shorter = shorter
        self.matched = matched
        # The longest pattern that the text ends with.
        self.match: str | None = None
        # How many of the text's last characters could be part of a later match.
        self.open_length: int = 0
        if shorter is not None:
            self.match = matched if patterns[start] == matched else shorter.match
            self.open_length = len(matched) if patterns[end - 1] != matched else shorter.open_length

    @classmethod
    def start(cls, patterns: Iterable[str]) -> "MatchState":
        ordered = sorted(set(patterns) - {""})
        return cls(ordered, "", 0, len(ordered), None)

    def __missing__(self, char: str) -> "MatchState":
        # A loop, since a chain of suffixes can be longer than Python's stack.
        unresolved = []
        for state in self.suffixes():
            if char in state:
                following = state[char]
                break
            unresolved.append(state)
        else:
            following = unresolved[-1]
        for state in reversed(unresolved):
            matched = state.matched + char
            start, end = prefix_range(self._patterns, matched, state._start, state._end)
            if start < end:
                following = MatchState(self._patterns, matched, start, end, following)
            state[char] = following
        return following

    def suffixes(self) -> Iterator["MatchState"]:
        """Every end of the text that begins a pattern, longest first, down to the empty one."""
        state: MatchState | None = self
        while state is not None:
            yield state
            state = state._shorter

    def patterns(self) -> list[str]:
        """The patterns that begin with `matched`."""
        return self._patterns[self._start : self._end]

    def scan(self, text: str) -> tuple["MatchState", int]:
        """Reads up to the first match. Returns the state, and the match's end in `text` or 0."""
        state = self
        for read, char in enumerate(text, 1):
            state = state[char]
            if state.match is not None:
                return state, read
        return state, 0

    def after(self, text: str) -> "MatchState":
        state = self
        for char in text:
            state = state[char]
        return state
