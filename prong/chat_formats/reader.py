"""One choice's text, split into content, reasoning and calls as it is generated."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from prong.chat_formats.events import Event, EventWriter, Prose
from prong.chat_formats.gemma_calls import read_gemma_call
from prong.chat_formats.harmony import read_messages
from prong.chat_formats.json_calls import Calls, read_json_calls, read_mistral_calls
from prong.chat_formats.source import Markers, Read, Source
from prong.chat_formats.syntax import CHANNEL, END, START, CallSyntax, ReasoningSyntax
from prong.chat_formats.tools import Schemas
from prong.chat_formats.xml_calls import read_xml_call

_CALL_READERS: dict[str, Callable[[Calls], Read[None]]] = {
    "object": read_json_calls,
    "array": read_mistral_calls,
    "named": read_mistral_calls,
    "xml": read_xml_call,
    "gemma": read_gemma_call,
}


@lru_cache(maxsize=32)
def _markers(dropped: frozenset[str], *wanted: str) -> Markers:
    return Markers(dropped.union(wanted))


class ReplyReader:
    """With no `schemas`, calls are not looked for. `dropped` texts are left out of prose."""

    def __init__(
        self,
        syntax: CallSyntax,
        schemas: Schemas,
        reasoning: ReasoningSyntax | None,
        is_reasoning: bool,
        dropped: frozenset[str],
    ) -> None:
        self._source = Source()
        self._writer = EventWriter(bool(schemas), syntax.short_ids)
        self._calls = Calls(self._source, self._writer, syntax, schemas)
        self._dropped = dropped
        self._reading = (
            read_messages(self._calls, _markers(dropped, START, CHANNEL, END))
            if syntax.body == "harmony"
            else self._read(reasoning, is_reasoning)
        )

    def feed(self, text: str) -> list[Event]:
        self._source.add(text)
        self._resume()
        return self._writer.drain()

    def close(self, cut_off: bool) -> list[Event]:
        """With `cut_off`, an unfinished call's arguments stay unfinished."""
        self._source.ended, self._source.cut_off = True, cut_off
        self._resume()
        self._writer.reasoning.finish()
        self._writer.content.finish()
        return self._writer.drain()

    def _resume(self) -> None:
        with suppress(StopIteration):
            next(self._reading)

    def _read(self, reasoning: ReasoningSyntax | None, is_reasoning: bool) -> Read[None]:
        source, calls, content = self._source, self._calls, self._writer.content
        if reasoning:
            yield from self._read_reasoning(reasoning, is_reasoning)
        if calls.schemas and calls.syntax.bare:
            source.hold()
            yield from read_json_calls(calls, listed_only=True)
            content.write(source.release())
        opener = calls.syntax.opener if calls.schemas else ""
        while (yield from self._copy_prose(content, opener)):
            source.hold(opener)
            yield from _CALL_READERS[calls.syntax.body](calls)
            content.write(source.release())

    def _read_reasoning(self, syntax: ReasoningSyntax, is_open: bool) -> Read[None]:
        """A block counts only at the start of a reply: later, the model is talking about one."""
        writer = self._writer
        writer.content.write((yield from self._source.space()))
        if (yield from self._source.take(syntax.opener)) or is_open:
            writer.content.meet_marker()
            writer.reasoning.meet_marker()
            if (yield from self._copy_prose(writer.reasoning, syntax.closer)):
                writer.reasoning.meet_marker()

    def _copy_prose(self, prose: Prose, end: str) -> Read[bool]:
        """Whether `end` was met."""
        markers = _markers(self._dropped, end)
        while marker := (yield from self._source.copy_until(markers, prose.write)):
            if marker == end:
                return True
        return False
