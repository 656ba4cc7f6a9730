"""Stop strings that watch only a reply's content, and not its reasoning or its calls."""

from dataclasses import dataclass, replace

from ..request import ContentReader, ContentStops
from .matching import MatchState

# How long after a stop string a reader may need to tell that it was content.
_UNDECIDED_CHARS = 64


@dataclass(slots=True, eq=False, repr=False)
class ContentWatch:
    """Tells when a choice can end. It cuts no text: whoever reads the reply does that.

    A reader cannot be copied, so a fork reads its text anew, and only once a stop is near.
    """

    _stops: ContentStops
    _start: MatchState
    # After all of the text, and after its content.
    _in_text: MatchState
    _in_content: MatchState
    _pieces: list[str]
    _undecided: int = 0
    _reader: ContentReader | None = None

    @classmethod
    def start(cls, stops: ContentStops) -> "ContentWatch":
        start = MatchState.start(stops.texts)
        return cls(stops, start, start, start, [])

    def fork(self) -> "ContentWatch":
        return replace(self, _pieces=["".join(self._pieces)], _reader=None)

    def push(self, text: str, may_stop: bool) -> str | None:
        """The stop that the content now holds, if any."""
        has_match = self._in_text.scan(text)[1]
        self._in_text = self._in_text.after(text)
        if self._reader is None and (has_match or self._undecided > 0):
            self._reader = self._stops.new_reader()
            earlier = self._reader("".join(self._pieces))
            self._in_content = self._start.after(earlier[-max(map(len, self._stops.texts)) :])
        self._pieces.append(text)
        self._undecided = _UNDECIDED_CHARS if has_match else self._undecided - len(text)
        if self._reader is None:
            return None
        content = self._reader(text)
        state, stop_end = self._in_content.scan(content) if may_stop else (self._start, 0)
        self._in_content = self._in_content.after(content)
        return state.match if stop_end else None
