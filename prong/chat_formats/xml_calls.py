"""Reading Qwen's XML parameters as JSON."""

import re

from prong.chat_formats.calls import NAME, Calls
from prong.chat_formats.json_text import as_json, escaped, loaded
from prong.chat_formats.source import Markers, Read, Sink, Source
from prong.chat_formats.syntax import (
    FUNCTION,
    FUNCTION_END,
    PARAMETER,
    PARAMETER_END,
    TOOL_CALL,
    TOOL_CALL_END,
    XML_VALUE_TAGS,
)
from prong.chat_formats.value_schema import UNKNOWN, ValueSchema

_KEY = re.compile(r"[^<>\n]*")
_AROUND_KEY = " \"'"
# How far to look for the end of a key, and for the tag after an end tag.
_KEY_CHARS, _GAP_CHARS = 256, 64
# A newline before a tag belongs to the tag.
_TAGS = Markers(before + tag for tag in XML_VALUE_TAGS for before in ("", "\n"))
_ENDS = {PARAMETER: PARAMETER_END, FUNCTION: FUNCTION_END}
_AFTER_PARAMETERS = (FUNCTION_END, TOOL_CALL_END, TOOL_CALL, FUNCTION)
_NEXT_CALL = rf"({TOOL_CALL}\s*)?{FUNCTION}"
# An end tag ends a value only where this follows it, or nothing does.
_FOLLOWERS = {
    PARAMETER_END: re.compile("|".join((PARAMETER, *_AFTER_PARAMETERS))),
    FUNCTION_END: re.compile(f"{TOOL_CALL_END}|{_NEXT_CALL}"),
    TOOL_CALL_END: re.compile(_NEXT_CALL),
}
# Tags that the value's own end tag follows are its last words.
_LAST_WORDS = re.compile(rf"(\s*({FUNCTION_END}|{TOOL_CALL_END}|{TOOL_CALL}))+\s*{PARAMETER_END}")
_NULLS = [
    start + word + tag for start in ("", "\n") for word in ("null", "None") for tag in _TAGS.texts
]


def read_xml_call(calls: Calls, has_opener: bool = True) -> Read[None]:
    """Reads a call after `<function=`. With no opener, only a listed tool with a body counts."""
    source = calls.source
    name = yield from source.span(NAME)
    if not name or not (yield from source.take(">")):
        return
    yield from source.space()
    body = yield from source.peek("{", PARAMETER, FUNCTION_END)
    if not (has_opener or (body and name in calls.schemas)):
        return
    write = calls.start(name)
    if body == "{":
        yield from calls.copy_arguments(name, write)
    elif not (yield from _Parameters(source, write, calls.schema(name)).copy()):
        write(source.release())
        yield from calls.copy_rest(write)
    yield from calls.close(FUNCTION_END)


def _typed(text: str, schema: ValueSchema) -> str:
    """The JSON of a raw value. One that has none of the schema's types is what it looks like."""
    typed = as_json(text, schema)
    if typed is None and "string" not in schema.types:
        typed = as_json(text, UNKNOWN)
    return typed or f'"{escaped(text)}"'


class _Parameters:
    """One call's parameters, on their way to `write`."""

    def __init__(self, source: Source, write: Sink, schema: ValueSchema) -> None:
        self._source, self._write, self._schema = source, write, schema
        self._seen: set[str] = set()
        # The keys whose tags ended a value that was left open.
        self._guessed: set[str] = set()

    def copy(self) -> Read[bool]:
        """False if they cannot be read to their end. The object then stays open."""
        source, write = self._source, self._write
        write("{")
        while (yield from source.peek(PARAMETER)):
            source.hold()
            source.skip(len(PARAMETER))
            key = (yield from source.span(_KEY)).strip(_AROUND_KEY)
            # If a guessed key comes again, its first tag may have been text after all.
            if not (yield from source.take(">")) or (key in self._seen and key in self._guessed):
                return False
            source.release()
            write(", " * bool(self._seen) + f'"{escaped(key)}": ')
            self._seen.add(key)
            if not (yield from self._copy_member(key)):
                return False
        has_ended = not (yield from source.ahead()) and not source.cut_off
        if has_ended or (yield from source.peek(*_AFTER_PARAMETERS)):
            write("}")
            return True
        return False

    def _copy_member(self, key: str) -> Read[bool]:
        write, schema = self._write, self._schema.member(key)
        pieces: list[str] = []

        def stream(text: str) -> None:
            pieces.append(text)
            write(escaped(text))

        may_be_null = schema.is_known and "null" in schema.types
        if schema.is_plain_text and not (may_be_null and (yield from self._source.peek(*_NULLS))):
            write('"')
            if not (yield from self._copy_value(stream)):
                return False
            write('"')
            value = "".join(pieces)
        elif (yield from self._copy_value(pieces.append)):
            written = _typed("".join(pieces), schema)
            write(written)
            value = loaded(written)
        else:
            write('"' + escaped("".join(pieces)))
            return False
        self._schema = self._schema.given(key, value)
        return True

    def _copy_value(self, sink: Sink) -> Read[bool]:
        """Up to the tag that comes after the value. False if no end was found for it."""
        source = self._source
        start = yield from source.ahead(2)
        is_inline = not start.startswith("\n")
        unsent = int(not is_inline)

        def copy(text: str) -> None:
            nonlocal unsent
            sink(text[unsent:])
            unsent = 0

        # The ends of the elements that the value quotes. Inside those, no tag counts.
        awaited: list[str] = []
        holds_end_tag = False
        # A tag in mid-line may be inside a JSON string, or end an element that was quoted there.
        ends_in_mid_line = is_inline or start[1:] not in ('"', "[", "{")
        while found := (yield from source.copy_to(_TAGS, copy)):
            tag = found.lstrip()
            begins_line = found != tag
            source.skip(len(found) - len(tag))
            if tag == PARAMETER_END and tag not in awaited:
                # A function's tag was quoted alone: this end belongs to no quoted element.
                awaited.clear()
            may_lack_end = not (awaited or holds_end_tag)
            if tag in _ENDS:
                is_placed = tag == PARAMETER and (begins_line or is_inline)
                if is_placed and may_lack_end and (yield from self._is_new_key()):
                    return True
                awaited += [_ENDS[tag]] * begins_line
                ends_in_mid_line &= begins_line
            elif awaited:
                if tag == awaited[-1]:
                    awaited.pop()
            elif tag == PARAMETER_END or may_lack_end:
                gap = yield from self._gap_before_follower(tag)
                is_placed = begins_line or is_inline or (tag == PARAMETER_END and ends_in_mid_line)
                if gap is not None and (is_placed or "\n" in gap):
                    source.skip(len(tag + gap) if tag == PARAMETER_END else 0)
                    return True
            holds_end_tag |= tag == PARAMETER_END
            source.skip(len(tag))
            copy(found)
        return False

    def _gap_before_follower(self, tag: str) -> Read[str | None]:
        """The space after the end tag that is next, if what follows lets it end a value."""
        rest = (yield from self._source.ahead(len(tag) + _GAP_CHARS))[len(tag) :]
        if _LAST_WORDS.match(rest):
            return None
        following = rest.lstrip()
        is_last = len(rest) < _GAP_CHARS
        if _FOLLOWERS[tag].match(following) or (is_last and not following):
            return rest[: len(rest) - len(following)]
        return None

    def _is_new_key(self) -> Read[bool]:
        """Whether the parameter tag that is next is one that this call could still have."""
        tag = yield from self._source.ahead(_KEY_CHARS)
        key, is_whole, _ = tag.removeprefix(PARAMETER).partition(">")
        key, keys = key.strip(_AROUND_KEY), self._schema.keys
        if not is_whole or key in self._seen or (key not in keys if keys else "\n" in key):
            return False
        self._guessed.add(key)
        return True
