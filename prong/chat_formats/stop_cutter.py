"""Cutting a reply's content at its stop string."""

from prong.chat_formats.events import Content, Event
from prong.engine.text.matching import MatchState


class StopCutter:
    """Cuts one choice's content at a stop string, and holds back what could begin one.

    With `first_wins`, the first stop ends the reply. Otherwise some may not count, as under
    `min_tokens`, and only the engine knows which one did.
    """

    def __init__(self, stops: MatchState, keeps_stop: bool, first_wins: bool) -> None:
        self._state, self._keeps_stop, self._first_wins = stops, keeps_stop, first_wins
        self._held = ""
        self.stop_reason: str | None = None

    def cut(self, events: list[Event], has_ended: bool, fired: object) -> list[Event]:
        """The events that can be sent now. `fired` is the engine's stop reason."""
        # The other events, each with how much content goes before it however the reply is cut up.
        others: list[tuple[int, Event]] = []
        for event in events:
            if self.stop_reason is not None:
                break
            if isinstance(event, Content):
                self._add(event.text)
            else:
                others.append((len(self._held) - self._state.open_length, event))
        if self.stop_reason is None and isinstance(fired, str) and fired in self._held:
            self._stop_at(self._held.rindex(fired) + len(fired), fired)
        is_over = has_ended or self.stop_reason is not None
        released = len(self._held) - (0 if is_over else self._state.open_length)
        text, self._held = self._held[:released], self._held[released:]
        kept: list[Event] = []
        start = 0
        for end, event in others:
            kept += [Content(text[start:end]), event] if text[start:end] else [event]
            start = end
        return [*kept, Content(text[start:])] if text[start:] else kept

    def _add(self, text: str) -> None:
        before = len(self._held)
        self._held += text
        if not self._first_wins:
            self._state = self._state.after(text)
            return
        self._state, stop_end = self._state.scan(text)
        if stop_end and self._state.match:
            self._stop_at(before + stop_end, self._state.match)

    def _stop_at(self, end: int, stop: str) -> None:
        self._held = self._held[: end if self._keeps_stop else end - len(stop)]
        self.stop_reason = stop
