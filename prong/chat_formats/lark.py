"""Writing a grammar in llguidance's Lark.

Its lexer is greedy and never backs up. So free text and the plain marker that ends it are one
terminal, while a marker that is a special token has to stand outside any terminal.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import orjson

from prong.engine.constraints.compiler import schema_rule
from prong.engine.constraints.constraint import MAX_WHITESPACE
from prong.engine.constraints.limits import MAX_GRAMMAR_CHARS
from prong.engine.errors import RequestError

ANY_TEXT = "/(?s:.*)/"
ANY_SPACE = r"/[ \t\r\n]*/"
SPACE = rf"/[ \t\r\n]{{1,{MAX_WHITESPACE}}}/?"

_MARKER = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")


def quoted(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", "\\u007f")


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def without(terminal: str, *texts: str) -> str:
    """Those matches of `terminal` that hold none of `texts`."""
    if not any(texts):
        return terminal
    return f"({terminal} & ~({ANY_TEXT} {one_of(map(quoted, filter(None, texts)))} {ANY_TEXT}))"


def schema_text(schema: Any) -> str:
    try:
        return orjson.dumps(schema).decode()
    except orjson.JSONEncodeError:
        raise RequestError(
            "tools", "a schema is nested too deeply, or holds a number past 64 bits"
        ) from None


class Lark:
    """A Lark grammar being written. Equal rules share one name."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._reserved = 0
        self._chars = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self, prefix: str = "r") -> str:
        self._reserved += 1
        return f"{prefix}{self._reserved}"

    def define(self, name: str, body: str) -> str:
        self._chars += len(name) + len(body)
        if self._chars > MAX_GRAMMAR_CHARS:
            raise RequestError(
                "tools",
                f"with response_format, they make a grammar of over {MAX_GRAMMAR_CHARS:,} "
                "characters; send fewer or smaller schemas",
            )
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str, prefix: str = "r") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(self.reserve(prefix), body)
        return self._names[prefix, body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def json(self, schema: Any) -> str:
        return self.rule(schema_rule(schema_text(schema)))

    def literal(self, text: str) -> str:
        """`text`, with the special tokens that it spells as those tokens."""
        parts, plain = [], ""
        for piece in _MARKER.split(text):
            if piece in self._special_ids:
                parts += [plain and quoted(plain), f"<[{self._special_ids[piece]}]>"]
                plain = ""
            else:
                plain += piece
        return " ".join(filter(None, [*parts, plain and quoted(plain)]))

    def until(self, terminal: str, marker: str) -> str:
        """`terminal`, none of whose matches holds `marker`, and then the marker."""
        if marker in self._special_ids:
            return f"{self.terminal(terminal)} {self.literal(marker)}"
        return self.terminal(f"{terminal} {quoted(marker)}")
