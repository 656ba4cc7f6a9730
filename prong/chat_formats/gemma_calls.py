"""Reading Gemma's arguments as JSON: keys are bare, and strings stand raw between quote tokens."""

import re

from prong.chat_formats.json_calls import NAME, Calls
from prong.chat_formats.json_text import CONSTANTS, copy_string, escaped
from prong.chat_formats.source import Markers, Read
from prong.chat_formats.syntax import GEMMA_CALL, GEMMA_QUOTE

_QUOTE = Markers([GEMMA_QUOTE])
_KEY = re.compile(r'[^:,{}\[\]<"]*')
_VALUE = re.compile(r"[^,{}\[\]<]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def read_gemma_call(calls: Calls) -> Read[None]:
    source = calls.source
    if not (yield from source.take_after_space(GEMMA_CALL)):
        return
    name = yield from source.span(NAME)
    if not name or not (yield from source.peek("{")):
        return
    write = calls.start(name)
    brackets: list[str] = []
    is_key = False
    while (char := (yield from source.ahead())) and not (
        yield from source.peek(calls.syntax.closer, calls.syntax.opener)
    ):
        if (yield from source.take(GEMMA_QUOTE)):
            write('"')
            if (yield from source.copy_until(_QUOTE, lambda text: write(escaped(text)))):
                write('"')
        elif char == '"':
            yield from copy_string(source, write)
        elif char in "{}[],:":
            write(source.skip(1) + " " * (char in ",:"))
            if char in "{[":
                brackets.append(char)
            elif char in "}]":
                brackets.pop()
            if not brackets:
                break
            is_key = char in "{," and brackets[-1] == "{"
        else:
            word = (source.skip(1) + (yield from source.span(_KEY if is_key else _VALUE))).rstrip()
            is_literal = not is_key and (word in CONSTANTS or _NUMBER.fullmatch(word))
            write(CONSTANTS.get(word, word) if is_literal else f'"{escaped(word)}"')
        yield from source.space()
    yield from calls.close()
