"""What a tool's schema says, for the syntaxes that do not write arguments as JSON.

Only the plain shapes are known here. The grammar has every other value written as JSON, where
llguidance enforces all of its keywords, and the readers take both forms.
"""

from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

DEFINITIONS = ("$defs", "definitions")
# Counting further, while watching for an end marker, outgrows llguidance's lexer.
_MAX_COUNTED_CHARS = 256
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}


@dataclass(frozen=True)
class PlainText:
    """A string schema with only a range of lengths or a list of options, perhaps nullable."""

    options: tuple[str, ...] | None = None
    shortest: int = 0
    longest: int | None = None
    nullable: bool = False


def has_only(schema: Any, *keywords: str) -> bool:
    return isinstance(schema, dict) and schema.keys() <= {*keywords, *_NOTES, *DEFINITIONS}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def counts(schema: dict[str, Any], least: str, most: str) -> tuple[int, int | None] | None:
    """The range that two keywords give, or None unless they make one."""
    low, high = schema.get(least, 0), schema.get(most)
    is_range = (
        type(low) is int and low >= 0 and (high is None or (type(high) is int and high >= low))
    )
    return (low, high) if is_range else None


def target(reference: Any, root: dict[str, Any]) -> Any:
    """What a $ref such as `#/$defs/a` points at, or None."""
    if not isinstance(reference, str):
        return None
    start, *steps = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(at): item for at, item in enumerate(node)}
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node


def plain_text(schema: Any, root: dict[str, Any]) -> PlainText | None:
    """A string, or a string or null, with no rule beyond its length or a list of options."""
    nullable = False
    if has_only(schema, "anyOf"):
        branches = listed(schema.get("anyOf"))
        others = [branch for branch in branches if branch != {"type": "null"}]
        if len(others) != 1:
            return None
        schema, nullable = others[0], len(branches) > 1
    if has_only(schema, "$ref"):
        schema = target(schema.get("$ref"), root)
    text = _plain_string(schema)
    return replace(text, nullable=True) if text and nullable else text


def _plain_string(schema: Any) -> PlainText | None:
    if not isinstance(schema, dict):
        return None
    types = listed(schema.get("type"))
    if has_only(schema, "type", "enum") or has_only(schema, "type", "const"):
        values = [schema["const"]] if "const" in schema else listed(schema.get("enum"))
        if values:
            options = tuple(value for value in values if isinstance(value, str))
            is_text = options and len(options) + values.count(None) == len(values)
            if not is_text or (types and "string" not in types):
                return None
            return PlainText(options, nullable=None in values and (not types or "null" in types))
    is_text = "string" in types and all(each in ("string", "null") for each in types)
    if is_text and has_only(schema, "type", "minLength", "maxLength"):
        lengths = counts(schema, "minLength", "maxLength")
        if lengths and (lengths[1] or lengths[0]) <= _MAX_COUNTED_CHARS:
            return PlainText(None, *lengths, nullable="null" in types)
    return None
