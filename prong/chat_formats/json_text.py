"""Arguments in JSON, Python's literals or Gemma's notation, passed on as JSON as they come.

Only spellings change: quotes, bare keys, constants, brackets, a last comma, and a value's type
where its schema leaves no doubt. No structure is mended, so what cannot be read stays invalid.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prong.chat_formats.source import Read, Sink, Source, markers_of
from prong.chat_formats.syntax import GEMMA_QUOTE
from prong.chat_formats.value_schema import UNKNOWN, ValueSchema, type_name

QUOTES = ('"', "'", GEMMA_QUOTE)
# Python's spellings too: templates print past arguments with them, and models follow.
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_IN_STRING = {quote: re.compile(f"[^{quote}\\\\]*") for quote in "\"'"}
_HEX_BYTE = re.compile("[0-9a-fA-F]{2}")
_KEY = re.compile(r"""[^:=,{}\[\]()<"']*""")
# Gemma quotes no key, so one such as "price (USD)" comes as it is.
_BRACED_KEY = re.compile(r"""[^:=,{}<"]*""")
_WORD = re.compile(r"""[^,{}\[\]()<"']*""")
# A word with none of the signs of an expression, or of a second member.
_BARE_TEXT = re.compile(r"(?!.*\s[\w-]+\s*:)[^=<]+", re.DOTALL)
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)} | str.maketrans(
    {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}
)


def escaped(text: str) -> str:
    """A piece of a JSON string."""
    return text.translate(_ESCAPES)


def copy_string(source: Source, sink: Sink) -> Read[bool]:
    """From the opening quote, which is next, through the closing one. False if there is none."""
    quote = yield from source.take(*QUOTES)
    sink('"')

    def write(text: str) -> None:
        sink(escaped(text))

    if quote == GEMMA_QUOTE:
        end = yield from source.copy_until(markers_of(quote), write)
    else:
        yield from source.copy(_IN_STRING[quote], write)
        while (end := source.skip(1)) == "\\":
            code = source.skip(len((yield from source.ahead())))
            if code == "x" and _HEX_BYTE.fullmatch((yield from source.ahead(2))):
                code = "u00"
            sink(code if code == "'" else end + code)
            yield from source.copy(_IN_STRING[quote], write)
    sink('"' if end else "")
    return bool(end)


def read_string(source: Source) -> Read[str | None]:
    """What the string that is next says; None if there is none, or it is broken."""
    pieces: list[str] = []
    if (yield from source.peek(*QUOTES)):
        yield from copy_string(source, pieces.append)
    return _text_of("".join(pieces))


def _text_of(string: str) -> str | None:
    with suppress(ValueError):
        # Half of a surrogate pair cannot be sent on.
        return json.loads(string).encode().decode()
    return None


@dataclass(slots=True)
class _Container:
    schema: ValueSchema
    # As the model is to write it.
    closer: str
    is_object: bool
    # The place of the value that comes next. Where an object's key comes next, None.
    key: str | None = None
    index: int = 0

    def next_schema(self) -> ValueSchema:
        if not self.is_object:
            return self.schema.item(self.index)
        return UNKNOWN if self.key is None else self.schema.member(self.key)


def copy_brackets(
    source: Source,
    sink: Sink,
    schema: ValueSchema,
    markers: tuple[str, ...] = (),
    bare_text: bool = False,
) -> Read[bool]:
    """From the bracket that is next through its match. False if a marker or the end comes first.

    With `bare_text`, a value with no quotes is a string.
    """
    # A marker that is JSON syntax too cannot tell that brackets were left open.
    stops = [marker for marker in markers if len(marker) > 1]
    stack: list[_Container] = []
    stop_starts = {stop[0] for stop in stops}
    while char := (yield from source.ahead()):
        if char in stop_starts and (yield from source.peek(*stops)):
            break
        inner = stack[-1] if stack else None
        if char in " \t\r\n":
            sink((yield from source.space()))
        elif char in _CLOSERS or inner is None:
            stack.append(_open(source, sink, inner.next_schema() if inner else schema, not stack))
        elif char in "}])":
            source.skip(1)
            sink(char if char != inner.closer else "}" if inner.is_object else "]")
            stack.pop()
            if not stack:
                return True
        elif char == ",":
            comma = source.skip(1) + (yield from source.space())
            sink("" if (yield from source.peek(inner.closer)) else comma)
            inner.key, inner.index = None, inner.index + 1
        elif char in ":=":
            source.skip(1)
            sink(":")
        elif inner.is_object and inner.key is None:
            bare_key = _BRACED_KEY if bare_text and inner.closer == "}" else _KEY
            inner.key = yield from _copy_key(source, sink, bare_key)
        else:
            yield from _copy_scalar(source, sink, inner.next_schema(), bare_text)
    return False


def _open(source: Source, sink: Sink, schema: ValueSchema, is_outermost: bool) -> _Container:
    bracket = shown = source.skip(1)
    # Parentheses hold a call's keywords or a tuple. Anywhere else they are an expression.
    if bracket == "(" and is_outermost and schema.types == {"object"}:
        shown = "{"
    elif bracket == "(" and "array" in schema.types and "string" not in schema.types:
        shown = "["
    sink(shown)
    return _Container(schema, _CLOSERS[bracket], is_object=shown == "{")


def _copy_key(source: Source, sink: Sink, bare_key: re.Pattern[str]) -> Read[str]:
    if (yield from source.peek(*QUOTES)):
        pieces: list[str] = []
        yield from copy_string(source, pieces.append)
        sink("".join(pieces))
        return _text_of("".join(pieces)) or ""
    key = (source.skip(1) + (yield from source.span(bare_key))).rstrip()
    # A key has no newline, but a comment before it does.
    sink(key if "\n" in key else f'"{escaped(key)}"')
    return key


def _copy_scalar(source: Source, sink: Sink, schema: ValueSchema, bare_text: bool) -> Read[None]:
    if not (yield from source.peek(*QUOTES)):
        text = source.skip(1) + (yield from source.span(_WORD))
        word = text.rstrip()
        is_whole = yield from source.ahead()
        sink((_word_as_json(word, schema, bare_text) if is_whole else word) + text[len(word) :])
    elif "string" in schema.types or schema.is_open:
        yield from copy_string(source, sink)
    else:
        pieces: list[str] = []
        yield from copy_string(source, pieces.append)
        string = "".join(pieces)
        sink(as_json(string, schema) or string)


def _word_as_json(word: str, schema: ValueSchema, bare_text: bool) -> str:
    literal = _CONSTANTS.get(word, word)
    if _LITERAL.fullmatch(literal):
        # Models write null for a value that they leave out, whatever the schema says.
        may_stand = literal == "null" or schema.is_open or _fits(literal, schema)
        is_text = "string" in schema.types and not may_stand
    else:
        is_text = bare_text and bool(_BARE_TEXT.fullmatch(word))
    return f'"{escaped(word)}"' if is_text else literal


def as_json(text: str, schema: ValueSchema) -> str | None:
    """The JSON of the value that all of `text` spells, if that is of one of the schema's types."""
    text = text.strip()
    value = _CONSTANTS.get(text, text)
    if text.startswith('"') and "string" not in schema.types:
        return as_json(_text_of(text) or "", schema)
    if text.startswith(tuple(_CLOSERS)):
        source = Source()
        pieces: list[str] = []
        source.add(text)
        source.ended = True
        try:
            next(copy_brackets(source, pieces.append, schema), None)
        except RecursionError:
            return None
        value = "".join(pieces) + source.skip(len(text))
    return value if _fits(value, schema) else None


def loaded(text: str) -> Any:
    """Strict JSON's value. Numbers are floats, since int refuses one of many digits."""
    return json.loads(text, parse_int=float, parse_constant=_refuse)


def _fits(text: str, schema: ValueSchema) -> bool:
    try:
        return type_name(loaded(text)) in schema.types
    except (ValueError, RecursionError):
        return False


def _refuse(constant: str) -> Any:
    raise ValueError(constant)
