"""A canonical schema in the keywords that llguidance enforces.

What cannot be said in them is left to the check of the finished answer, so a relaxed schema admits
all that the schema does, and perhaps more. The one exception is numbers past 2^53.
"""

from collections.abc import Callable, Iterator
from enum import Flag, auto
from typing import Any

from .canonical_schema import Schema, is_number, place_of, subschemas
from .complement import all_of, any_of
from .conditions import MAX_CASES, Conditions
from .patterns import UUID_PATTERNS, is_regular, regular_parts

# llguidance reads every number as a float64.
_MAX_EXACT = 2**53 - 1
_BOUND_SIGNS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_FORMATS = {
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
}


class Feature(Flag):
    """What llguidance takes in most schemas, and not in all. The cheapest to lose comes first."""

    # not, if, dependencies, propertyNames and their like, said in other keywords.
    CONDITIONS = auto()
    # Patterns, steps and bounds that it refuses even alone.
    UNTRIED_SCALARS = auto()
    # It counts properties only where all those that are listed are required.
    PROPERTY_COUNTS = auto()
    # It takes no two patterns that one name could match.
    PATTERN_PROPERTIES = auto()
    # It cannot intersect a definition with anything from inside that definition.
    RECURSION = auto()
    SCALARS = auto()
    INTERSECTIONS = auto()


class Relaxer:
    """Relaxes a canonical schema to `features`. `compiles` tries a small schema on llguidance."""

    def __init__(
        self, definitions: list[Schema], features: Feature, compiles: Callable[[Schema], bool]
    ) -> None:
        self._definitions = definitions
        self._features = features
        self._compiles = compiles
        self._cut: set[tuple[int, int]] = set()
        if Feature.RECURSION not in features:
            self._cut = _circular_references(definitions)
        self._place = 0
        self._conditions = Conditions(definitions)

    def definitions(self) -> list[Schema]:
        room = MAX_CASES if Feature.CONDITIONS in self._features else 0
        relaxed = []
        for place, definition in enumerate(self._definitions):
            self._place = place
            relaxed.append(self._relax(definition, room))
        return relaxed

    def _relax(self, schema: Schema, room: int) -> Schema:
        """`room` is the number of cases that conditions may still make of a value."""
        if isinstance(schema, bool):
            return schema
        if "$ref" in schema:
            place = place_of(schema["$ref"])
            if isinstance(target := self._definitions[place], bool):
                return target
            return (self._place, place) in self._cut or schema

        conditions, room = self._conditions.fitting(schema, room)
        own, patterns = self._own_keywords(schema, room)
        parts: list[Schema] = []
        # Properties are written in the order in which llguidance meets them.
        own_at = 0
        for keyword, value in schema.items():
            if keyword == "properties":
                own_at = len(parts)
            elif keyword == "allOf":
                parts += (self._relax(each, room) for each in value)
            elif keyword in ("anyOf", "oneOf"):
                parts.append(any_of(self._relax(each, room) for each in value))
            elif keyword in ("const", "enum"):
                parts.append(_exact_values([value] if keyword == "const" else value))
        if Feature.INTERSECTIONS not in self._features:
            return parts[0] if parts and "properties" not in own else own or True
        parts.insert(own_at, own or True)
        whole = all_of([*parts, *patterns, *(self._relax(each, 0) for each in conditions)])
        # Flat where it can be, since llguidance reads JSON only 128 levels deep.
        if isinstance(whole, dict) and own and whole.get("allOf", [None])[0] is own:
            return own | {"allOf": whole["allOf"][1:]}
        return whole

    def _own_keywords(self, schema: dict[str, Any], room: int) -> tuple[dict[str, Any], list[Any]]:
        """Those that llguidance reads as one schema, and the further patterns of a string."""
        plain = ["type", "required", "minItems", "maxItems"]
        plain += ["minProperties", "maxProperties"] * (Feature.PROPERTY_COUNTS in self._features)
        own = {keyword: schema[keyword] for keyword in plain if keyword in schema}
        for keyword in schema.keys() & {"items", "additionalProperties"}:
            own[keyword] = self._relax(schema[keyword], room)
        if "prefixItems" in schema:
            own["prefixItems"] = [self._relax(each, room) for each in schema["prefixItems"]]
        if "properties" in schema:
            own["properties"] = {k: self._relax(v, room) for k, v in schema["properties"].items()}
        if keyed := schema.get("patternProperties"):
            own |= self._pattern_properties(keyed, own.get("additionalProperties", True), room)
        patterns = []
        for scalar in filter(self._takes, _scalar_rules(schema)):
            if "pattern" in scalar and "pattern" in own:
                patterns.append(scalar)
            else:
                own |= scalar
        return dict(sorted(own.items())), patterns

    def _takes(self, scalar: dict[str, Any]) -> bool:
        if Feature.SCALARS not in self._features:
            return False
        return Feature.UNTRIED_SCALARS in self._features or self._compiles(scalar)

    def _pattern_properties(
        self, keyed: dict[str, Schema], others: Schema, room: int
    ) -> dict[str, Any]:
        values = [self._relax(each, room) for each in keyed.values()]
        if Feature.PATTERN_PROPERTIES in self._features and all(map(is_regular, keyed)):
            return {"patternProperties": dict(zip(keyed, values, strict=True))}
        # The grammar cannot tell which pattern a name matches, so any of their values will do.
        return {"additionalProperties": any_of([*values, others])}


def _scalar_rules(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The keywords for strings and numbers, one at a time."""
    for keyword in ("minLength", "maxLength", "multipleOf"):
        if keyword in schema:
            yield {keyword: schema[keyword]}
    if "pattern" in schema:
        yield from ({"pattern": each} for each in regular_parts(schema["pattern"]))
    if (name := schema.get("format")) in _FORMATS:
        yield {"format": name}
    elif name in UUID_PATTERNS:
        yield {"pattern": UUID_PATTERNS[name]}
    # How far out each bound lies: below zero, it demands a number of that size.
    reaches = {key: schema[key] * sign for key, sign in _BOUND_SIGNS.items() if key in schema}
    if min(reaches.values(), default=0) > -_MAX_EXACT:
        # Tightening a far bound, such as int64's, lets nothing invalid through.
        yield from ({key: _BOUND_SIGNS[key] * min(far, _MAX_EXACT)} for key, far in reaches.items())


def _exact_values(values: list[Any]) -> Schema:
    """A value that holds a number past 2^53 stands for all of its type."""
    exact = [value for value in values if _is_exact(value)]
    kinds = {list: "array", dict: "object", int: "integer", float: "number"}
    types = sorted({kinds[type(value)] for value in values if not _is_exact(value)})
    return any_of([bool(exact) and {"enum": exact}, bool(types) and {"type": types}])


def _is_exact(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not is_number(value) or abs(value) <= _MAX_EXACT


def _circular_references(definitions: list[Schema]) -> set[tuple[int, int]]:
    """(from, to) for enough references that no circle is left without them."""

    def targets(place: int) -> Iterator[int]:
        nodes = subschemas(definitions[place])
        return iter(sorted({place_of(node["$ref"]) for node in nodes if "$ref" in node}))

    circular, seen = set(), {0}
    # Depth first, without recursion: a chain may be thousands long.
    path = {0: targets(0)}
    while path:
        place = next(reversed(path))
        if (target := next(path[place], None)) is None:
            path.popitem()
        elif target in path:
            circular.add((place, target))
        elif target not in seen:
            seen.add(target)
            path[target] = targets(target)
    return circular
