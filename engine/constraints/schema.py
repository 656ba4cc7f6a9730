"""Readies a JSON schema for llguidance, refusing what it would accept and then not enforce."""

from collections.abc import Iterator
from typing import Any

import orjson

from prong.engine.constraints.constraint import structure_error
from prong.engine.constraints.limits import MAX_PROPERTIES

MAX_WHITESPACE = 16

# llguidance reads every number as a float64.
_MAX_EXACT = 2**53 - 1
_BOUND_SIGNS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_DATA_KEYWORDS = {"const", "enum", "default", "examples"}


def prepare_schema(text: str) -> str:
    try:
        schema = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise structure_error(f"the schema is not JSON (at character {error.pos})") from None
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise structure_error("the schema must be a JSON object")
    for subschema in _subschemas(schema):
        _keep_numbers_exact(subschema)
        _check_property_count(subschema)
    # This replaces the caller's own options, which could turn keywords off.
    schema["x-guidance"] = {"whitespace_pattern": rf"[\x20\x0A\x0D\x09]{{1,{MAX_WHITESPACE}}}"}
    try:
        return orjson.dumps(schema).decode()
    except orjson.JSONEncodeError:
        raise structure_error("the schema is nested too deeply; flatten it with $ref") from None


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Looks under unknown keywords too, since a $ref can point anywhere."""
    waiting: list[Any] = [schema]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            yield node
            for keyword, value in node.items():
                if keyword in _SCHEMA_MAPS and isinstance(value, dict):
                    waiting += value.values()
                elif keyword not in _DATA_KEYWORDS:
                    waiting.append(value)


def _keep_numbers_exact(schema: dict[str, Any]) -> None:
    for keyword, sign in _BOUND_SIGNS.items():
        bound = schema.get(keyword)
        # Tightening a far bound, such as int64's, lets nothing invalid through.
        if isinstance(bound, int | float) and bound * sign > _MAX_EXACT:
            schema[keyword] = sign * _MAX_EXACT
    waiting = [schema.get(keyword) for keyword in ("const", "enum", *_BOUND_SIGNS)]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list | dict):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and abs(value) > _MAX_EXACT:
            raise structure_error("the schema demands a number past 2^53; use a string for it")


def _check_property_count(schema: dict[str, Any]) -> None:
    properties = schema.get("properties")
    if isinstance(properties, dict) and len(properties) > MAX_PROPERTIES:
        raise structure_error(f"an object may list {MAX_PROPERTIES} properties at most")
    # A grammar cannot stop a free key from repeating, and a repeat counts only once.
    least, required = schema.get("minProperties"), schema.get("required")
    has_free_keys = schema.get("additionalProperties") is not False or "patternProperties" in schema
    named = len(required) if isinstance(required, list) else 0
    if has_free_keys and isinstance(least, int | float) and least > named + 1:
        raise structure_error(
            "minProperties can exceed the number of required properties by one at most"
        )
