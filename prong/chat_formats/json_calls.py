"""Reading calls whose arguments are JSON."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import orjson

from prong.chat_formats.events import EventWriter
from prong.chat_formats.json_text import copy_object, read_string
from prong.chat_formats.source import Read, Sink, Source
from prong.chat_formats.syntax import ARGS, ARGUMENT_KEYS, CALL_ID, NAME_CHARS, CallSyntax
from prong.chat_formats.tools import Schemas

NAME = re.compile(f"[{NAME_CHARS}]*")
_QUOTED_ARGUMENT_KEYS = [f'"{key}"' for key in ARGUMENT_KEYS]


@dataclass
class Calls:
    """What the readers of calls work on.

    A reader starts after the opener, with the source holding. It releases what it has understood,
    and whatever is still held when it returns becomes content.
    """

    source: Source
    writer: EventWriter
    syntax: CallSyntax
    schemas: Schemas

    def start(self, name: str) -> Callable[[str], None]:
        self.source.release()
        return self.writer.start_call(name)

    def copy_arguments(self, sink: Sink) -> Read[None]:
        return copy_object(self.source, sink, (self.syntax.opener, self.syntax.closer))

    def close(self, *closers: str) -> Read[None]:
        """Takes those of `closers` that follow, in order, and then the syntax's own."""
        for closer in filter(None, (*closers, self.syntax.closer)):
            self.source.hold(self.source.release())
            if (yield from self.source.take_after_space(closer)):
                self.source.release()


def read_json_calls(calls: Calls, listed_only: bool = False) -> Read[None]:
    """One object, or several with or without the brackets of an array."""
    source = calls.source
    is_array = yield from source.take_after_space("[")
    if not (yield from _read_object(calls, listed_only)):
        return
    while True:
        source.hold()
        separator = yield from source.take_after_space(",", ";")
        if not separator and not (yield from source.peek("{")):
            break
        if not (yield from _read_object(calls, listed_only)):
            return
    yield from calls.close("]" if is_array else "")


def read_mistral_calls(calls: Calls) -> Read[None]:
    """Either of the family's forms, whichever the template uses."""
    source = calls.source
    yield from source.space()
    name = yield from source.span(NAME)
    if not name:
        yield from read_json_calls(calls)
        return
    if (yield from source.take(CALL_ID)):
        yield from source.span(NAME)
    yield from source.take_after_space(ARGS)
    yield from source.space()
    if (yield from source.peek("{")):
        yield from calls.copy_arguments(calls.start(name))


def _read_object(calls: Calls, listed_only: bool) -> Read[bool]:
    """Whether a whole call was read. Arguments stream if the name comes before them."""
    source = calls.source
    if not (yield from source.take_after_space("{")):
        return False
    name, started = "", False
    # Arguments that cannot stream: they came first, or inside a string.
    early: list[str] = []
    depth = 1
    while True:
        yield from source.space()
        key = yield from read_string(source)
        if not key or not (yield from source.take_after_space(":")):
            return False
        yield from source.space()
        is_object = yield from source.peek("{")
        if key == '"function"' and is_object and not name:
            source.skip(1)
            depth += 1
            continue
        if key in _QUOTED_ARGUMENT_KEYS and not started and not early:
            if is_object:
                yield from calls.copy_arguments(calls.start(name) if name else early.append)
                started = bool(name)
            elif (yield from source.take("null")):
                early.append("{}")
            elif (text := _decoded((yield from read_string(source)))) is not None:
                early.append(text)
            else:
                return False
        elif key == '"name"' and not name:
            quoted = yield from read_string(source)
            name = _decoded(quoted) or ""
            if not name or (listed_only and quoted[1:-1] not in calls.schemas):
                return False
        elif key not in ('"id"', '"type"') or not (yield from read_string(source)):
            return False
        if name and early and not started:
            calls.start(name)("".join(early) or "{}")
            started = True
        if started:
            source.hold(source.release())
        while depth and (yield from source.take_after_space("}")):
            depth -= 1
        if not depth:
            break
        if not (yield from source.take(",")):
            if started and (yield from source.take(calls.syntax.closer)):
                source.release()
            return False
    if name and not started:
        calls.start(name)("{}")
    if name:
        source.release()
    return bool(name)


def _decoded(quoted: str) -> str | None:
    try:
        return orjson.loads(quoted)
    except orjson.JSONDecodeError:
        return None
