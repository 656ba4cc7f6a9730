"""One choice's text, split into content, reasoning and calls as it is generated."""

from contextlib import suppress

from prong.chat_formats.calls import Calls
from prong.chat_formats.events import Content, Event, EventWriter, Prose
from prong.chat_formats.harmony import read_messages
from prong.chat_formats.json_calls import read_calls
from prong.chat_formats.source import Read, Sink, Source, markers_of
from prong.chat_formats.syntax import FUNCTION, CallSyntax, ReasoningSyntax
from prong.chat_formats.tools import Schemas
from prong.chat_formats.xml_calls import read_xml_call


class ReplyReader:
    """A streaming parser of one choice's text. With no `schemas`, calls are not looked for.

    `dropped` texts stay out of prose. `is_strict`: a grammar checks calls, but none in reasoning.
    """

    def __init__(
        self,
        syntax: CallSyntax,
        schemas: Schemas,
        reasoning: ReasoningSyntax | None,
        is_reasoning: bool,
        dropped: frozenset[str],
        is_strict: bool,
    ) -> None:
        self._source = Source()
        self._writer = EventWriter(bool(schemas), syntax.short_ids)
        self._calls = Calls(self._source, self._writer, syntax, schemas)
        self._dropped, self._is_strict = dropped, is_strict
        self._openers = (syntax.opener, *syntax.other_openers) if schemas else ()
        self._reading = (
            read_messages(self._calls, dropped)
            if syntax.body == "harmony"
            else self._read(reasoning, is_reasoning)
        )

    def feed(self, text: str) -> list[Event]:
        self._source.add(text)
        self._resume()
        return self._writer.drain()

    def content(self, text: str) -> str:
        """Feeds `text`, and returns only the content."""
        return "".join(event.text for event in self.feed(text) if isinstance(event, Content))

    def close(self, cut_off: bool) -> list[Event]:
        """The last events. With `cut_off`, an unfinished call's arguments stay unfinished."""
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
        if calls.schemas and calls.syntax.may_lead:
            source.hold()
            yield from read_calls(calls, has_opener=False)
            source.put_back(source.release())
        yield from self._read_calls_among(content)

    def _read_calls_among(self, prose: Prose) -> Read[None]:
        source, calls = self._source, self._calls
        while opener := (yield from self._copy_prose(prose.write, *self._openers)):
            source.hold(opener)
            if opener == FUNCTION or (yield from source.take_after_space(FUNCTION)):
                yield from read_xml_call(calls, has_opener=opener != FUNCTION)
            else:
                yield from read_calls(calls)
            prose.write(source.release())

    def _read_reasoning(self, syntax: ReasoningSyntax, is_open: bool) -> Read[None]:
        """A block counts only at the start of a reply: later, the model is talking about one."""
        source, content, reasoning = self._source, self._writer.content, self._writer.reasoning
        content.write((yield from source.space()))
        if not ((yield from source.take(syntax.opener)) or is_open):
            return
        content.meet_marker()
        reasoning.meet_marker()
        openers = () if self._is_strict else self._openers
        end = yield from self._copy_prose(reasoning.write, syntax.closer, *openers)
        if end and end != syntax.closer:
            # A call in reasoning is a draft if an answer follows, and else it is the answer.
            source.hold(end)
            draft = [] if end in self._dropped else [end]
            end = yield from self._copy_prose(draft.append, syntax.closer)
            written = source.release().removesuffix(end)
            yield from source.space()
            if (yield from source.ahead()) or source.cut_off:
                reasoning.write("".join(draft))
            else:
                source.put_back(written)
                yield from self._read_calls_among(reasoning)
        if end:
            reasoning.meet_marker()

    def _copy_prose(self, sink: Sink, *ends: str) -> Read[str]:
        """Returns the one of `ends` that was met, if any."""
        markers = markers_of(*ends, beside=self._dropped)
        while marker := (yield from self._source.copy_until(markers, sink)):
            if marker in ends:
                break
        return marker
