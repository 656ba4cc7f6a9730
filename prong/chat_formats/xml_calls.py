"""Reading Qwen's XML parameters as JSON. Only the tool's schema tells 1 from "1"."""

import json
import re
from functools import cache
from typing import Any

from prong.chat_formats.json_calls import NAME, Calls
from prong.chat_formats.json_text import CONSTANTS, escaped
from prong.chat_formats.schemas import plain_text, possible_types, type_name
from prong.chat_formats.source import Markers, Read, Sink, Source
from prong.chat_formats.syntax import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END, XML_CALL_END

_KEY = re.compile(r"[^<>\n]*")
_END_TAGS = (PARAMETER_END, "\n" + PARAMETER_END)
_VALUE_ENDS = Markers([*_END_TAGS, XML_CALL_END])
_NULLS = [word + end for word in ("null", "None") for end in _VALUE_ENDS.texts]


def read_xml_call(calls: Calls) -> Read[None]:
    source = calls.source
    if not (yield from source.take_after_space(FUNCTION)):
        return
    name = yield from source.span(NAME)
    if not name or not (yield from source.take(">")):
        return
    write = calls.start(name)
    yield from source.space()
    if (yield from source.peek("{")):
        yield from calls.copy_arguments(write)
    else:
        yield from _read_parameters(source, write, calls.schemas.get(name, {}))
    yield from calls.close(FUNCTION_END)


def _read_parameters(source: Source, write: Sink, root: dict[str, Any]) -> Read[None]:
    properties = root.get("properties")

    @cache
    def describe(key: str) -> tuple[bool, set[str]]:
        """Whether the value is written as it is, and its types."""
        if not isinstance(properties, dict) or key not in properties:
            return True, {"string"}
        return bool(plain_text(properties[key], root)), possible_types(properties[key], root)

    write("{")
    separator = ""
    while True:
        source.hold()
        if not (yield from source.take(PARAMETER)):
            break
        key = yield from source.span(_KEY)
        if not (yield from source.take(">")):
            break
        source.release()
        write(f'{separator}"{escaped(key)}": ')
        separator = ", "
        is_inline = not (yield from source.take("\n"))
        is_text, types = describe(key)
        if is_text and not ("null" in types and (yield from source.peek(*_NULLS))):
            write('"')
            if not (yield from _copy_value(source, lambda text: write(escaped(text)), is_inline)):
                return
            write('"')
        else:
            pieces: list[str] = []
            if not (yield from _copy_value(source, pieces.append, is_inline)):
                write("".join(pieces))
                return
            write(_as_json("".join(pieces), types))
    if (yield from source.peek(FUNCTION_END)) or not (yield from _was_cut_off(source)):
        write("}")


def _was_cut_off(source: Source) -> Read[bool]:
    """Whether the reply was cut off here, or inside the tag that comes next."""
    longest = len(FUNCTION_END)
    return len((yield from source.ahead(longest))) < longest and source.cut_off


def _copy_value(source: Source, sink: Sink, is_inline: bool) -> Read[bool]:
    """False if it was cut off. An end tag that no other tag follows is part of the value."""
    while end := (yield from source.copy_until(_VALUE_ENDS, sink)):
        if end == XML_CALL_END:
            return True
        gap = ""
        # A newline before the next end tag belongs to that tag.
        while not (yield from source.peek(*_END_TAGS)):
            if not (char := (yield from source.take(" ", "\n", "\t", "\r"))):
                break
            gap += char
        # A JSON string holds no newline, so a tag inside one never counts.
        if (is_inline or "\n" in end + gap) and (
            (yield from source.peek(PARAMETER, FUNCTION_END)) or not (yield from source.ahead())
        ):
            return True
        sink(end + gap)
    return not source.cut_off


def _as_json(text: str, types: set[str]) -> str:
    value = CONSTANTS.get(text.strip(), text.strip())
    try:
        # Only the type is wanted; orjson would refuse a number that is too large for it.
        parsed = json.loads(value, parse_int=float, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return f'"{escaped(text)}"'
    return value if type_name(parsed) in types or "string" not in types else f'"{escaped(text)}"'


def _refuse(constant: str) -> None:
    raise ValueError(constant)
