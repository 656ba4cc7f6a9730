"""The values that break a canonical schema, as a schema with no `not`.

It is how a grammar gets at `not`, `if` and `oneOf`. Where the exact set cannot be written, the
result holds more, so that no valid answer is ruled out.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from .canonical_schema import KEYWORDS, TYPES, Schema, is_number, place_of
from .patterns import ANY_CHAR, literal

# The keywords that one complement may look at. It also ends a chain of references.
_MAX_KEYWORDS = 64
_MAX_LISTED = 32
# The pattern for all other strings grows with the square of their length.
_MAX_EXCLUDED_CHARS = 200
_OPPOSITES = {
    "minimum": ("exclusiveMaximum", 0),
    "maximum": ("exclusiveMinimum", 0),
    "exclusiveMinimum": ("maximum", 0),
    "exclusiveMaximum": ("minimum", 0),
    "minLength": ("maxLength", -1),
    "maxLength": ("minLength", 1),
    "minItems": ("maxItems", -1),
    "maxItems": ("minItems", 1),
}


def any_of(schemas: Iterable[Schema]) -> Schema:
    return _combined("anyOf", schemas, decisive=True)


def all_of(schemas: Iterable[Schema]) -> Schema:
    return _combined("allOf", schemas, decisive=False)


def _combined(keyword: str, schemas: Iterable[Schema], decisive: bool) -> Schema:
    kept: list[Schema] = []
    for schema in schemas:
        if schema is decisive:
            return decisive
        if isinstance(schema, dict):
            kept += schema[keyword] if schema.keys() == {keyword} else [schema]
    return {keyword: kept} if len(kept) > 1 else kept[0] if kept else not decisive


def complement(schema: Schema, definitions: list[Schema], types: Iterable[str] = TYPES) -> Schema:
    """A schema for the values that break `schema`. Only those of `types` matter to the caller."""
    return _Complement(definitions).of(schema, {*types})


class _Complement:
    def __init__(self, definitions: list[Schema]) -> None:
        self._definitions = definitions
        self._keywords_left = _MAX_KEYWORDS

    def of(self, schema: Schema, types: set[str]) -> Schema:
        if isinstance(schema, bool):
            return not schema
        self._keywords_left -= len(schema)
        if self._keywords_left < 0:
            return True
        kinds = {"any", *types, "number"} if "integer" in types else {"any", *types}
        return any_of(
            way
            for keyword, value in schema.items()
            if keyword == "$ref" or KEYWORDS[keyword][0] in kinds
            for way in self._ways_to_break(keyword, value, types)
        )

    def _ways_to_break(self, keyword: str, value: Any, types: set[str]) -> Iterator[Schema]:
        match keyword:
            case "enum" | "required" | "properties" | "allOf" | "anyOf" if len(value) > _MAX_LISTED:
                yield True
            case "$ref":
                yield self.of(self._definitions[place_of(value)], types)
            case "not":
                yield value
            case "allOf":
                yield from (self.of(each, types) for each in value)
            case "anyOf":
                yield all_of(self.of(each, types) for each in value)
            case "type":
                allowed = {*value, "integer"} if "number" in value else {*value}
                yield _of_types(types - allowed)
            case "const" | "enum":
                yield from _other_values([value] if keyword == "const" else value, types)
            case "required":
                yield from ({"type": ["object"], "properties": {name: False}} for name in value)
            case "properties":
                for name, schema in value.items():
                    if (broken := self.of(schema, {*TYPES})) is not False:
                        yield {"type": ["object"], "properties": {name: broken}, "required": [name]}
            case _ if keyword in _OPPOSITES:
                opposite, step = _OPPOSITES[keyword]
                if not step or value + step >= 0:
                    yield {"type": [KEYWORDS[keyword][0]], opposite: value + step}
            case _:
                applies_to = KEYWORDS[keyword][0]
                yield applies_to == "any" or _of_types({applies_to})


def _of_types(types: set[str]) -> Schema:
    return bool(types) and {"type": [each for each in TYPES if each in types]}


def _other_values(values: list[Any], types: set[str]) -> Iterator[Schema]:
    whole = set(types)
    if None in values:
        whole.discard("null")
    if "boolean" in types and (flags := {each for each in values if isinstance(each, bool)}):
        whole.discard("boolean")
        yield from ({"const": flag} for flag in {True, False} - flags)
    if types & {"number", "integer"} and (numbers := sorted(filter(is_number, values))):
        whole -= {"number", "integer"}
        for low, high in pairwise([None, *numbers, None]):
            bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
            yield {"type": ["number"]} | {k: v for k, v in bounds.items() if v is not None}
    texts = {each for each in values if isinstance(each, str)}
    if "string" in types and texts and sum(map(len, texts)) <= _MAX_EXCLUDED_CHARS:
        whole.discard("string")
        yield {"type": ["string"], "pattern": _any_text_but(texts)}
    yield _of_types(whole)


def _any_text_but(texts: set[str]) -> str:
    """Any other text stops short of one of `texts`, or leaves all of them at some character."""
    starts = sorted({text[:length] for text in texts for length in range(len(text) + 1)})
    branches = []
    for start in starts:
        following = "".join(each[-1] for each in starts if each and each[:-1] == start)
        other = f"[^{literal(following)}]" if following else ANY_CHAR
        branches.append(f"{literal(start)}(?:{other}{ANY_CHAR}*)" + "?" * (start not in texts))
    return f"^(?:{'|'.join(branches)})$"
