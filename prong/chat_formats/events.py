"""The parts of a reply, and the writer that gathers them."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter

SHORT_ID_CHARS = 9


@dataclass(frozen=True, slots=True)
class Content:
    """More of the text that the reply shows its user."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """More of the model's reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """The start of a tool call. `index` counts the reply's calls."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of the JSON text of a call's arguments."""

    index: int
    text: str


Event = Content | Reasoning | CallStart | CallArguments
_MakeEvent = Callable[[str], Event]


class Prose:
    """Content or reasoning. Whitespace that only parts it from a marker is left out."""

    def __init__(self, emit: Callable[[str], None], holds_space: bool) -> None:
        self._emit = emit
        self._holds_space = holds_space
        self._space: list[str] = []
        self._has_begun = False
        self._at_marker = False

    def write(self, text: str) -> None:
        if self._has_begun and not self._holds_space:
            self._emit(text)
            return
        if words := text.rstrip():
            shown = "".join(self._space) + words
            self._emit(shown.lstrip() if self._at_marker and not self._has_begun else shown)
            self._space.clear()
            self._has_begun, self._at_marker = True, False
        self._space.append(text[len(words) :])
        if self._has_begun and not self._holds_space:
            self.finish()

    def meet_marker(self) -> None:
        self._at_marker = True

    def finish(self) -> None:
        if not self._at_marker:
            self._emit("".join(self._space))
        self._space.clear()


class EventWriter:
    """Gathers what a reader finds as events, until `drain` takes them."""

    def __init__(self, expects_calls: bool, short_ids: bool) -> None:
        self._short_ids = short_ids
        self._pieces: list[tuple[_MakeEvent, str]] = []
        self._calls = 0
        self.content = Prose(partial(self._add, Content), holds_space=expects_calls)
        self.reasoning = Prose(partial(self._add, Reasoning), holds_space=True)

    def start_call(self, name: str) -> Callable[[str], None]:
        """Returns the function that takes the call's arguments."""
        digits = secrets.token_hex(12)
        call_id = digits[:SHORT_ID_CHARS] if self._short_ids else f"call_{digits}"
        self.content.meet_marker()
        self.reasoning.meet_marker()
        self._add(partial(CallStart, self._calls, call_id), name)
        self._calls += 1
        return partial(self._add, partial(CallArguments, self._calls - 1))

    def drain(self) -> list[Event]:
        pieces, self._pieces = self._pieces, []
        runs = groupby(pieces, itemgetter(0))
        return [make("".join(text for _, text in run)) for make, run in runs]

    def _add(self, make: _MakeEvent, text: str) -> None:
        if text:
            self._pieces.append((make, text))
