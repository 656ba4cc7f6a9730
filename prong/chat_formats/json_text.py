"""JSON that is passed on as it comes, valid or not."""

import re

from prong.chat_formats.source import Read, Sink, Source

# Python's spellings too: templates print past arguments with them, and models follow.
CONSTANTS = {word: word.lower() for word in ("true", "True", "false", "False", "null")} | {
    "None": "null"
}

_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)} | str.maketrans(
    {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}
)


def escaped(text: str) -> str:
    """A piece of a JSON string."""
    return text.translate(_ESCAPES)


def copy_string(source: Source, sink: Sink) -> Read[None]:
    """From the opening quote, which is next, through the closing one."""
    sink(source.skip(1))
    while True:
        yield from source.copy(_IN_STRING, sink)
        char = source.skip(1)
        sink(char)
        if char != "\\":
            return
        sink(source.skip(len((yield from source.ahead()))))


def read_string(source: Source) -> Read[str]:
    """With its quotes and escapes; nothing if no string is next."""
    pieces: list[str] = []
    if (yield from source.peek('"')):
        yield from copy_string(source, pieces.append)
    return "".join(pieces)


def copy_object(source: Source, sink: Sink, markers: tuple[str, ...]) -> Read[None]:
    """From the brace that is next through its match, or up to a marker outside any string."""
    # A marker that is JSON syntax too cannot tell that brackets were left open.
    stops = [marker for marker in markers if len(marker) > 1]
    depth = 0
    while (char := (yield from source.ahead())) and not (yield from source.peek(*stops)):
        if char == '"':
            yield from copy_string(source, sink)
        else:
            sink(source.skip(1))
            depth += (char in "{[") - (char in "}]")
            if depth == 0:
                return
        yield from source.copy(_BETWEEN_STRINGS, sink)
