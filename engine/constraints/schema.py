"""A JSON schema's two forms: one for the grammar, and one for checking the finished answer."""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import orjson

from .canonical_schema import Schema, as_document, canonical
from .constraint import FIELD, MAX_WHITESPACE, UnsatisfiableError, check_length, structure_error
from .grammar import cause_of, check_optional_parts, find_fault, invalid
from .limits import MAX_GRAMMAR_CHARS
from .relaxed_schema import Feature, Relaxer
from .sized_cache import SizedCache

_OPTIONS = {
    "whitespace_pattern": rf"[\x20\x0A\x0D\x09]{{1,{MAX_WHITESPACE}}}",
    # Otherwise \u can spell only control characters, and "Z\u00fcrich" becomes "Z\u0000ich".
    "json_allow_general_unicode_escapes": True,
}
# Words of llguidance's refusals, and the feature that each points to.
_SUSPECTS = {
    "min/maxProperties": Feature.PROPERTY_COUNTS,
    "patternProperty": Feature.PATTERN_PROPERTIES,
    "circular references": Feature.RECURSION,
}
_UNSATISFIABLE = re.compile(
    r"[^:]*: [^:]*: Unsatisfiable schema(?:.*\n  while processing \S*/([0-9]+)\n)?"
)
_MAX_EMPTY_DEFINITIONS = 16
# Of single keywords, at a millisecond or two each. The rest are left to the check.
_MAX_TRIALS = 500
# Rewriting spells classes out, and repeats what a reference points into.
_MAX_REWRITTEN_CHARS = 4 * MAX_GRAMMAR_CHARS


@dataclass(frozen=True)
class PreparedSchema:
    """A JSON schema in both forms: for the check of an answer, and for the grammar."""

    # The JSON text of all that the schema asks.
    canonical: str
    # The body of a Lark rule, for as much of that as llguidance can enforce.
    rule: str
    estimated_bytes: int


_prepared = SizedCache[PreparedSchema](64 << 20)


def prepare_schema(text: str) -> PreparedSchema:
    """A schema's two forms. Raises RequestError if it is invalid, too large or unsatisfiable."""
    return _prepared.get(text, lambda: _prepare(text))


def _prepare(text: str) -> PreparedSchema:
    check_length("schema", text)
    try:
        schema = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise structure_error(f"the schema is not JSON (at character {error.pos})") from None
    if not isinstance(schema, dict | bool):
        raise structure_error("the schema must be a JSON object")
    try:
        definitions = canonical(schema)
        whole = _text(as_document(definitions))
        # Many of a tool's parameters differ only in their descriptions.
        shared = _prepared.get((whole,), lambda: _with_rule(whole, definitions))
        return replace(shared, estimated_bytes=shared.estimated_bytes + len(text))
    except (RecursionError, orjson.JSONEncodeError):
        raise structure_error("the schema is nested too deeply; flatten it with $ref") from None
    except ValueError as error:
        raise invalid("json", str(error)) from None


def _with_rule(whole: str, definitions: list[Schema]) -> PreparedSchema:
    rule = _tightest_rule(definitions)
    return PreparedSchema(whole, rule, 1000 + len(whole) + len(rule))


def _tightest_rule(definitions: list[Schema]) -> str:
    """Gives up one feature after another, until llguidance takes the schema."""
    find_fault_once = cache(find_fault)
    taken: dict[str, bool] = {}
    features, emptied = ~Feature(0), 0

    def compiles(schema: Schema) -> bool:
        lark = f"start: {_rule({'allOf': [schema]})}"
        if lark not in taken and len(taken) < _MAX_TRIALS:
            taken[lark] = not find_fault(lark)
        return taken.get(lark, False)

    while True:
        rule = _rule(as_document(Relaxer(definitions, features, compiles).definitions()))
        check_optional_parts(rule)
        if not (fault := find_fault_once(f"start: {rule}")):
            return rule
        if empty := _UNSATISFIABLE.match(fault):
            place = int(empty[1] or 0)
            if not place:
                cause = cause_of(fault, keep_position=False).rpartition("schema: ")[2]
                raise UnsatisfiableError(FIELD, f"no value fits the schema: {cause}")
            # llguidance refuses a definition that nothing fits, even where it is optional.
            if emptied < _MAX_EMPTY_DEFINITIONS and place < len(definitions):
                definitions[place] = False
                emptied += 1
                continue
        if not features:
            raise ValueError(fault)
        features = _without_suspect(features, fault.partition("\n")[0])


def _without_suspect(features: Feature, fault: str) -> Feature:
    """Conditions can cause any fault, so they go first, and return if they were not the cause."""
    if Feature.CONDITIONS not in features:
        for words, suspect in _SUSPECTS.items():
            if words in fault and suspect in features:
                return features & ~suspect | Feature.CONDITIONS
    return features & ~next(iter(features))


def _rule(schema: dict[str, Any]) -> str:
    return f"%json {_text(schema | {'x-guidance': _OPTIONS})}"


def _text(schema: dict[str, Any]) -> str:
    text = orjson.dumps(schema).decode()
    if len(text) > _MAX_REWRITTEN_CHARS:
        raise ValueError("it is too large with its references written out")
    return text
