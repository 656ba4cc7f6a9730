"""What follows from the keywords that llguidance lacks, said in those that it has.

`not`, `if`, `oneOf`, `dependencies`, `propertyNames` and their like are checked on the finished
answer in any case. The more of them the grammar knows, the fewer answers fail there.
"""

import math
from collections.abc import Iterator
from typing import Any

from .canonical_schema import KEYWORDS, TYPES, Schema, as_list, place_of
from .complement import all_of, any_of, complement
from .patterns import ANY_CHAR, UUID_PATTERNS, regular_parts

# The ways in which conditions may split one value, and the properties of all those ways together:
# the grammar follows them side by side.
MAX_CASES = 16
_MAX_CASE_PROPERTIES = 500
# Subschemas and names that are looked at. Past this, a schema's further conditions are left out.
_MAX_STEPS = 50_000
_STEPS_A_COMPLEMENT = 20


class Conditions:
    """Restates one canonical schema's conditions for llguidance, within a budget of work."""

    def __init__(self, definitions: list[Schema]) -> None:
        self._definitions = definitions
        self._steps_left = _MAX_STEPS

    def fitting(self, schema: dict[str, Any], room: int) -> tuple[list[Schema], int]:
        """Canonical schemas that `schema` implies, as many as make `room` cases at most.

        Also returns the room that is left for its subschemas.
        """
        fitting: list[Schema] = []
        if room and self._steps_left > 0:
            for condition in self._implied(schema):
                if not fitting:
                    names = sum(len(each.get("properties", ())) for each in self._in_place(schema))
                    room = max(min(room, _MAX_CASE_PROPERTIES // max(names, 1)), 1)
                if (cases := _cases(condition)) <= room:
                    fitting.append(condition)
                    room //= cases
        return fitting, room

    def _implied(self, schema: dict[str, Any]) -> Iterator[Schema]:
        types = schema.get("type", TYPES)

        def outside(subschema: Schema, within: Schema = True) -> Schema:
            self._steps_left -= _STEPS_A_COMPLEMENT
            own = within.get("type") if isinstance(within, dict) else None
            return complement(subschema, self._definitions, own or types)

        if "not" in schema:
            yield outside(schema["not"])
        if "propertyNames" in schema:
            yield from self._names(schema["propertyNames"])
        if schema.get("unevaluatedProperties", True) is not True:
            yield from self._unevaluated(schema)
        if "contains" in schema:
            yield {"minItems": schema.get("minContains", 1)}
        if schema.get("uniqueItems") and "prefixItems" not in schema:
            for items in self._all_that_apply(schema.get("items", True)):
                if "enum" in items:
                    yield {"maxItems": len(items["enum"])}
        if "if" in schema:
            met = all_of([schema["if"], schema.get("then", True)])
            yield any_of([met, all_of([outside(schema["if"]), schema.get("else", True)])])
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, need in schema.get(keyword, {}).items():
                need = {"required": need} if isinstance(need, list) else need
                yield any_of([{"properties": {name: False}}, all_of([{"required": [name]}, need])])
        branches = schema.get("oneOf", ())
        # Branches with properties of their own nearly always exclude each other already.
        described = (each for branch in branches for each in self._all_that_apply(branch))
        if 1 < len(branches) <= MAX_CASES and not any("properties" in each for each in described):
            yield any_of(
                all_of(
                    [one, *(outside(other, one) for other in branches[:at] + branches[at + 1 :])]
                )
                for at, one in enumerate(branches)
            )

    def _names(self, names: Schema) -> Iterator[Schema]:
        closed = {"additionalProperties": False}
        if names is False:
            yield closed
        for rule in self._all_that_apply(names):
            if "enum" in rule or "const" in rule:
                listed = rule.get("enum", [rule.get("const")])
                yield closed | {"properties": {n: True for n in listed if isinstance(n, str)}}
                return
            if "pattern" in rule:
                pattern = regular_parts(rule["pattern"])[0]
            elif rule.get("format") in UUID_PATTERNS:
                pattern = UUID_PATTERNS[rule["format"]]
            elif "minLength" in rule or "maxLength" in rule:
                pattern = f"^{ANY_CHAR}{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$"
            else:
                continue
            # llguidance takes no two patterns that one name could match.
            yield closed | {"patternProperties": {pattern: True}}
            return

    def _unevaluated(self, schema: dict[str, Any]) -> Iterator[Schema]:
        """The names that no subschema lists are surely not evaluated."""
        beside = list(self._in_place(schema))
        is_open = any("unevaluatedProperties" in each for each in beside[1:]) or any(
            each.keys() & {"additionalProperties", "patternProperties"} for each in beside
        )
        if not is_open:
            names = {name: True for each in beside for name in each.get("properties", ())}
            yield {"properties": names, "additionalProperties": schema["unevaluatedProperties"]}

    def _all_that_apply(self, schema: Schema) -> Iterator[dict[str, Any]]:
        return self._reached(schema, ("allOf",))

    def _in_place(self, schema: Schema) -> Iterator[dict[str, Any]]:
        """The subschemas that may apply to the value itself, `schema` first."""
        keywords = ("allOf", "anyOf", "oneOf", "if", "then", "else")
        return self._reached(schema, (*keywords, "dependencies", "dependentSchemas"))

    def _reached(self, schema: Schema, keywords: tuple[str, ...]) -> Iterator[dict[str, Any]]:
        found: list[Any] = [schema]
        seen: set[int] = set()
        for node in found:
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                self._steps_left -= 1 + len(node.get("properties", ())) + len(node.get("enum", ()))
                yield node
                if "$ref" in node:
                    found.append(self._definitions[place_of(node["$ref"])])
                for keyword in filter(node.__contains__, keywords):
                    is_map = KEYWORDS[keyword][1] in ("map", "dependencies")
                    found += node[keyword].values() if is_map else as_list(node[keyword])


def _cases(schema: Schema) -> int:
    """The alternatives that a schema makes of a value, once its intersections are worked out."""
    if isinstance(schema, bool):
        return 1
    branches = [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
    counts = [sum(map(_cases, each)) for each in branches]
    return math.prod([*counts, *map(_cases, schema.get("allOf", ()))])
