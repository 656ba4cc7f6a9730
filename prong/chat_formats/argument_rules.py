"""Grammar rules for a tool's arguments in Qwen's XML and in Gemma's notation."""

import re
from typing import Any

from prong.chat_formats.lark import Lark, one_of, quoted, schema_text, without
from prong.chat_formats.schemas import (
    DEFINITIONS,
    PlainText,
    counts,
    has_only,
    listed,
    plain_text,
    target,
)
from prong.chat_formats.syntax import GEMMA_QUOTE, PARAMETER, PARAMETER_END, XML_VALUE_TAGS
from prong.engine.constraints.constraint import UnsatisfiableError

# Deeper values are written as JSON.
_MAX_DEPTH = 16
# As zod writes `never`, and an optional value outside an object.
_NEVER: tuple[Any, ...] = (False, {"not": {}})
_PLAIN_KEY = re.compile(r"[\w.$@-]+( [\w.$@-]+)*")
# With one of these, a part of a schema means something else when taken out of the whole.
_POSITIONAL = re.compile(
    r'"\$ref":"(?!#/(\$defs|definitions)/)|"\$(id|anchor|dynamicRef)":|"(\$defs|definitions)":'
)


class ArgumentRules:
    """Writes into `lark` the rules for the arguments of one tool, whose schema is `root`."""

    def __init__(self, lark: Lark, root: dict[str, Any]) -> None:
        self._lark = lark
        self._root = root
        self._definitions = {key: root[key] for key in DEFINITIONS if key in root}
        self._referenced: dict[str, str] = {}
        rest = {key: value for key, value in root.items() if key not in DEFINITIONS}
        self._can_split = not any(
            _POSITIONAL.search(schema_text(part)) for part in (rest, *self._definitions.values())
        )

    def xml(self) -> str:
        lark = self._lark
        properties = self._properties(self._root)
        if properties is None:
            return f'{lark.json(self._root)} "\\n"'
        end = "\n" + PARAMETER_END
        parameters = []
        for key, schema, is_required in properties:
            text = plain_text(schema, self._root)
            if text and (raw := _raw_text(text, *XML_VALUE_TAGS)):
                value = lark.until(one_of([raw, '"null"', '"None"']) if text.nullable else raw, end)
            elif text:
                return f'{lark.json(self._root)} "\\n"'
            else:
                # Some of the family's templates print booleans as Python does.
                is_flag = has_only(schema, "type") and "boolean" in listed(schema.get("type"))
                spellings = [self._json(schema)] + ['"True"', '"False"'] * is_flag
                value = f"{one_of(spellings)} {quoted(end)}"
            start = quoted(f"{PARAMETER}{key}>\n")
            parameters.append(lark.rule(f'{start} {value} "\\n"') + "?" * (not is_required))
        return " ".join(parameters)

    def gemma(self) -> str:
        return self._gemma_object(self._root, 0) or self._lark.json(self._root)

    def _gemma_value(self, schema: Any, depth: int) -> str:
        lark = self._lark
        if depth > _MAX_DEPTH or not isinstance(schema, dict):
            return self._json(schema)
        text = plain_text(schema, self._root)
        if text and (raw := _raw_text(text, GEMMA_QUOTE)):
            string = f"{lark.literal(GEMMA_QUOTE)} {lark.until(raw, GEMMA_QUOTE)}"
            return lark.rule(string + ' | "null"' * text.nullable)
        if has_only(schema, "$ref") and (definition := target(schema.get("$ref"), self._root)):
            if schema["$ref"] not in self._referenced:
                name = self._referenced[schema["$ref"]] = lark.reserve()
                lark.define(name, self._gemma_value(definition, depth + 1))
            return self._referenced[schema["$ref"]]
        if has_only(schema, "anyOf") and (branches := listed(schema.get("anyOf"))):
            branches = [each for each in branches if each not in _NEVER] or branches
            return lark.rule(one_of(self._gemma_value(each, depth + 1) for each in branches))
        native = self._gemma_object(schema, depth) or self._gemma_array(schema, depth)
        return native or self._json(schema)

    def _gemma_object(self, schema: dict[str, Any], depth: int) -> str | None:
        lark = self._lark
        properties = self._properties(schema)
        if properties is None:
            return None
        # The members from here on: where none came before them, and where one did.
        first = later = '"}"'
        # The template sorts keys, in what it shows of a schema too.
        for key, value, is_required in sorted(properties, key=lambda each: each[0].lower())[::-1]:
            item = self._gemma_value(value, depth + 1)
            member = lark.rule(f"{quoted(key + ':')} {item} {later}")
            first = member if is_required else lark.rule(f"{member} | {first}")
            later = lark.rule(f'"," {member}' + f" | {later}" * (not is_required))
        return lark.rule(f'"{{" {first}')

    def _gemma_array(self, schema: dict[str, Any], depth: int) -> str | None:
        is_plain = has_only(schema, "type", "items", "minItems", "maxItems")
        sizes = counts(schema, "minItems", "maxItems")
        if schema.get("type") != "array" or not is_plain or not sizes or sizes[1] == 0:
            return None
        least, most = sizes
        item = self._gemma_value(schema.get("items", {}), depth + 1)
        more = f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}' * (most != 1)
        return self._lark.rule(f'"[" ({item} {more}){"?" * (least == 0)} "]"')

    def _properties(self, schema: dict[str, Any]) -> list[tuple[str, Any, bool]] | None:
        """(key, schema, whether required), if the object is just a list of properties."""
        properties, required = schema.get("properties"), listed(schema.get("required"))
        if (
            self._can_split
            and schema.get("type") == "object"
            and has_only(schema, "type", "properties", "required", "additionalProperties")
            and schema.get("additionalProperties", False) is False
            and isinstance(properties, dict)
            and all(_PLAIN_KEY.fullmatch(key) for key in properties)
            and all(
                isinstance(value, dict) and value not in _NEVER for value in properties.values()
            )
            and all(isinstance(key, str) and key in properties for key in required)
        ):
            needed = set(required)
            return [(key, value, key in needed) for key, value in properties.items()]
        return None

    def _json(self, schema: Any) -> str:
        refers = isinstance(schema, dict) and '"$ref"' in schema_text(schema)
        try:
            return self._lark.json(schema | self._definitions if refers else schema)
        except UnsatisfiableError:
            # The whole can be met, so this part is optional. The check refuses a call that has it.
            return self._lark.json({})


def _raw_text(text: PlainText, *ends: str) -> str | None:
    """A terminal for a raw string that holds none of `ends`. None if an option holds one."""
    if text.options is None:
        longest = "" if text.longest is None else text.longest
        return without(f"/(?s:.{{{text.shortest},{longest}}})/", *ends)
    if any(end in option for option in text.options for end in ends):
        return None
    return one_of(map(quoted, text.options))
