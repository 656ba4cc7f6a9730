"""Schemas as users' libraries write them, and random ones with every keyword."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import re
from typing import Annotated, Literal
from uuid import UUID

import pydantic
from pydantic import BaseModel, Field


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=0, le=9)]


class Litter(BaseModel):
    kind: Literal["litter"]
    members: list["Pet"]


Pet = Annotated[Cat | Litter, Field(discriminator="kind")]
Litter.model_rebuild()
V4 = "7c9e6679-7425-40de-944b-e07fc1f90ae7"
CAT = {"kind": "cat", "lives": 9}

# A type, a value of it, and one that is not, or None.
PYDANTIC = {
    "uuid4": (pydantic.UUID4, V4, V4.replace("-4", "-1")),
    "path": (pathlib.Path, "/a/b c", 3),
    "secret": (pydantic.SecretStr, "s", 3),
    "bytes": (bytes, "abc", 3),
    "address": (pydantic.IPvAnyAddress, "10.0.0.1", 3),
    "network": (ipaddress.IPv4Network, "10.0.0.0/8", 3),
    "url": (pydantic.HttpUrl, "https://example.com/a", "no url"),
    "regex": (re.Pattern, "a+", "(a"),
    "date": (datetime.date, "2024-02-29", "2023-02-29"),
    "decimal": (decimal.Decimal, "-1.50", [1]),
    "price": (Annotated[float, Field(multiple_of=0.01)], 19.99, 19.999),
    "set": (set[int], [1, 2], [1, 2, 1]),
    "optional set": (frozenset[Colour] | None, ["red", "green"], ["red", "red"]),
    "enum keys": (dict[Colour, int], {"green": 1}, {"blue": 1}),
    "uuid keys": (dict[UUID, int], {V4: 1}, {"a": 1}),
    "short keys": (dict[Annotated[str, Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
    "sized dict": (Annotated[dict[str, int], Field(min_length=2)], {"a": 1, "b": 2}, {"a": 1}),
    "union": (Pet, {"kind": "litter", "members": [CAT]}, {"kind": "litter", "members": [{}]}),
    "tuple": (tuple[int, str], [1, "a"], ["a", 1]),
    "rust pattern": (Annotated[str, Field(pattern=r"\A(?P<n>[[:alpha:]]\pL)\z")], "aé", "éa"),
    "huge": (Literal[2**60 + 1], 2**60 + 1, 2**60),
}

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
EMAIL = TEXT | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.+-]+@[a-z]+\.[a-z]{2,}$"}
PASSWORD = TEXT | {"pattern": r"^(?=.*[A-Z])(?=.*\d).{4,}$"}
AB = {"type": "object", "properties": {"a": WHOLE, "b": WHOLE}}
SHIPPING = {
    "type": "object",
    "properties": {"country": {"enum": ["US", "NO"]}, "zip": TEXT},
    "required": ["country", "zip"],
    "if": {"properties": {"country": {"const": "US"}}},
    "then": {"properties": {"zip": {"pattern": "^[0-9]{5}$"}}},
    "else": {"properties": {"zip": {"pattern": "^[0-9]{4}$"}}},
}
TREE = {"type": "object", "properties": {"next": {"$ref": "#", "required": ["n"]}, "n": WHOLE}}

# A schema in zod's manner or a person's, a value that fits, one that does not, the keyword that
# this breaks, and whether the grammar keeps a model from writing it.
WRITTEN = {
    "email": (EMAIL, "a.b@c.no", "a..b@c.no", "format|pattern", True),
    "look-ahead": (TEXT | {"pattern": r"^(?!admin)\w+$"}, "ada", "admins", "pattern", False),
    "password": (PASSWORD, "abC1", "abc1", "pattern", True),
    "look-behind": (TEXT | {"pattern": r"^[a-z.]+(?<!\.)$"}, "a.b", "a.", "pattern", False),
    "backreference": (TEXT | {"pattern": r"^([ab])-\1$"}, "a-a", "a-b", "pattern", False),
    "boundary": (TEXT | {"pattern": r"\bcat\b"}, "a cat", "cats", "pattern", False),
    "inner anchor": (TEXT | {"pattern": r"^(a|^b)+$"}, "ba", "ab", "pattern", False),
    "escaped text": (TEXT | {"pattern": r"^\<a\_\é\ [\w-.]{x}"}, "<a_é -{x}", "a", "pattern", True),
    "cuid": (TEXT | {"format": "cuid", "pattern": r"^c[^\s-]{2,}$"}, "cab", "ca", "pattern", True),
    "reference": (TEXT | {"format": "uri-reference"}, "../a", "a b", "format", False),
    "set": ({"type": "array", "uniqueItems": True}, [1, "1"], [{}, {}], "uniqueItems", False),
    "record": ({"propertyNames": {"pattern": "^x"}}, {"x": 1}, {"y": 1}, "propertyNames", True),
    "never": (AB | {"properties": {"a": {"not": {}}}}, {"b": 1}, {"a": 1}, "not", True),
    "not": (TEXT | {"not": {"enum": ["no", "none"]}}, "non", "none", "not", True),
    "overlap": ({"oneOf": [WHOLE | {"minimum": 0}, WHOLE | {"maximum": 5}]}, 7, 3, "oneOf", True),
    "factors": ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, 4, 6, "oneOf", False),
    "either": (
        AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        *({"b": 1}, {"a": 1, "b": 1}, "oneOf", True),
    ),
    "if": (
        SHIPPING,
        *({"country": "NO", "zip": "0150"}, {"country": "US", "zip": "0150"}, "if/then", True),
    ),
    "dependencies": (
        DRAFT_7 | AB | {"dependencies": {"a": ["b"]}},
        *({"a": 1, "b": 2}, {"a": 1}, "dependencies", True),
    ),
    "contains": ({"contains": {"const": 1}}, [2, 1], [2], "contains", False),
    "unevaluated": (
        {"allOf": [AB], "unevaluatedProperties": False},
        *({"a": 1}, {"c": 1}, "unevaluatedProperties", True),
    ),
    "counted": (AB | {"maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}, "maxProperties", False),
    "all counted": (
        AB | {"minProperties": 2, "additionalProperties": False, "not": {"required": ["c"]}},
        *({"a": 1, "b": 1}, {"a": 1}, "minProperties", False),
    ),
    "two patterns": (
        {"patternProperties": {"^a": WHOLE, "b$": {"minimum": 3}}},
        *({"ab": 3}, {"ab": 2}, "minimum", False),
    ),
    "circular": (TREE, {"next": {"n": 1}}, {"next": {"n": "1"}}, "type", False),
    "old tuple": (
        DRAFT_7 | {"items": [WHOLE, {"$ref": "#/items/0"}], "additionalItems": False},
        *([1, 2], [1, "2"], "type", True),
    ),
    "beside an old reference": (
        DRAFT_7 | {"$ref": "#/definitions/ab", "required": ["a"], "definitions": {"ab": AB}},
        *({"a": 1}, {"b": 1}, "required", True),
    ),
    "old bound": (
        DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True},
        *(2, 1, "exclusiveMinimum", True),
    ),
    "empty definition": (
        {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": WHOLE | {"minimum": 3, "maximum": 2}}},
        *([], [3], "maximum", True),
    ),
    "anchor": (
        {"items": {"$ref": "#n"}, "$defs": {"a": WHOLE | {"$anchor": "n"}}},
        *([1], ["1"], "type", True),
    ),
    "tiny step": ({"multipleOf": 1e-12, "maximum": 2}, 1, 3, "maximum", True),
    "sloppy notes": (
        TEXT | {"description": None, "examples": "a", "required": True, "$id": "#a"},
        *("a", 1, "type", True),
    ),
}

NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, 3, -1, 1.5, "", "a", "b", "ab", "ba"]
PATTERNS = ["^a", "b$", "^(?!a)", "^(?=.*b)a", r"^(.)\1$", "(?<=a)b"]


def random_value(rng, depth=2):
    shape = rng.randrange(4) if depth else 0
    if shape < 2:
        return rng.choice(SCALARS)
    if shape == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return {name: random_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randint(0, 3))}


def any_schema(rng, depth=2):
    """It may name `#/$defs/inner`, but only for a part of its value."""
    if rng.random() < 0.06:
        return rng.random() < 0.7

    def inner():
        return any_schema(rng, depth - 1)

    def part():
        return {"$ref": "#/$defs/inner"} if rng.random() < 0.15 else inner()

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    sizes = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    flat = [
        lambda: {"type": rng.choice(types)},
        lambda: {"type": rng.sample(types, 3)},
        lambda: {"enum": rng.sample(SCALARS, 3)},
        lambda: {"const": random_value(rng, 1)},
        lambda: {rng.choice(sizes + bounds): rng.randint(0, 2)},
        lambda: {"multipleOf": rng.choice([2, 0.5])},
        lambda: {"pattern": rng.choice(PATTERNS)},
        lambda: {"required": names()},
        lambda: {"uniqueItems": True},
        lambda: {"dependentRequired": {rng.choice(NAMES): names()}},
    ]
    nested = [
        lambda: {rng.choice(["allOf", "anyOf", "oneOf"]): [inner(), inner()]},
        lambda: {rng.choice(["not", "propertyNames", "contains"]): inner()},
        lambda: {"if": inner(), rng.choice(["then", "else"]): inner()},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
        lambda: {rng.choice(["items", "additionalProperties"]): part()},
        lambda: {rng.choice(["unevaluatedItems", "unevaluatedProperties"]): inner()},
        lambda: {"prefixItems": [part()]},
        lambda: {"properties": {name: part() for name in names()}},
        lambda: {"patternProperties": {each: inner() for each in rng.sample(PATTERNS[:3], 2)}},
        lambda: {"dependentSchemas": {rng.choice(NAMES): inner()}},
    ]
    schema = {}
    for make in rng.sample(flat + 2 * nested * (depth > 0), rng.randint(1, depth + 1)):
        schema |= make()
    return schema
