"""Text that arrives in chunks, read as if it were whole.

Each read is a generator that yields until the text so far settles its answer, so a parser built
from them cannot tell where the chunks were cut. None looks ahead by more than a few words.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

_Result = TypeVar("_Result")
Read = Generator[None, None, _Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")


class Markers:
    """Texts to look for. Of two that start at one place, the shorter is found."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = frozenset(filter(None, texts))
        self.prefixes = {text[:end] for text in self.texts for end in range(1, len(text) + 1)}
        firsts = re.escape("".join({text[0] for text in self.texts}))
        self.unmarked = re.compile(f"[^{firsts}]*" if firsts else "(?s).*")


@lru_cache(maxsize=64)
def markers_of(*texts: str, beside: frozenset[str] = frozenset()) -> Markers:
    return Markers(beside.union(texts))


class Source:
    """A cursor over a reply's text, whose reads wait for the chunks that they need."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._held: list[str] | None = None
        self.ended = False
        self.cut_off = False

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def put_back(self, text: str) -> None:
        self._text, self._at = text + self._text[self._at :], 0

    def hold(self, read_already: str = "") -> None:
        """Keeps what is read from here on, in case it turns out to be no markup."""
        self._held = [read_already]

    def release(self) -> str:
        held, self._held = self._held or [], None
        return "".join(held)

    def skip(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self._held is not None:
            self._held.append(text)
        return text

    def ahead(self, count: int = 1) -> Read[str]:
        """The next characters, unread; fewer at the end."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def peek(self, *options: str) -> Read[str]:
        """The first of `options` that comes next, or nothing."""
        for option in filter(None, options):
            while (seen := self._text[self._at : self._at + len(option)]) != option:
                if self.ended or not option.startswith(seen):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Read[str]:
        return self.skip(len((yield from self.peek(*options))))

    def copy(self, run: re.Pattern[str], sink: Sink) -> Read[None]:
        """Reads `run`, any number of characters of one class, into `sink`."""
        while True:
            found = run.match(self._text, self._at)
            if found and found.end() > self._at:
                sink(self.skip(found.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def span(self, run: re.Pattern[str]) -> Read[str]:
        pieces: list[str] = []
        yield from self.copy(run, pieces.append)
        return "".join(pieces)

    def space(self) -> Read[str]:
        return self.span(_SPACE)

    def take_after_space(self, *options: str) -> Read[str]:
        yield from self.space()
        return (yield from self.take(*options))

    def copy_to(self, markers: Markers, sink: Sink) -> Read[str]:
        """Reads up to the next marker and returns it, unread; at the end, nothing."""
        while True:
            yield from self.copy(markers.unmarked, sink)
            count = 1
            while len(seen := (yield from self.ahead(count))) == count and seen in markers.prefixes:
                if seen in markers.texts:
                    return seen
                count += 1
            if not seen:
                return ""
            sink(self.skip(1))

    def copy_until(self, markers: Markers, sink: Sink) -> Read[str]:
        """Reads through the next marker and returns it; at the end, nothing."""
        return self.skip(len((yield from self.copy_to(markers, sink))))
