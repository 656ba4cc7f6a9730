"""A schema of any draft, rewritten to say the same in a small part of draft 2020-12.

A canonical schema has only the keywords that constrain. It is a list of definitions, the root
first, and each `$ref` names one of them by its place. So nothing that reads it meets an `$id`,
a draft's own spelling, or an address to fetch.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jsonschema_specifications import REGISTRY
from referencing import Specification
from referencing import jsonschema as drafts
from referencing.exceptions import Unresolvable

from .constraint import structure_error
from .limits import MAX_GRAMMAR_CHARS, MAX_OPTIONAL_PROPERTIES, MAX_PROPERTIES
from .patterns import respelled

if TYPE_CHECKING:
    from referencing._core import Resolver

Schema = dict[str, Any] | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_DEFINITION = "#/$defs/"
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# By a part of their addresses, which users write in several ways.
_DRAFTS = {
    "draft-04": drafts.DRAFT4,
    "draft-06": drafts.DRAFT6,
    "draft-07": drafts.DRAFT7,
    "2019-09": drafts.DRAFT201909,
}
# A definition that holds another's target repeats it, so the whole can outgrow its text.
_MAX_SUBSCHEMAS = MAX_GRAMMAR_CHARS // 4

# Each keyword, by the type that it applies to and by what it holds.
_KEYWORDS_BY_TYPE = {
    "any": {
        "types": "type",
        "value": "const",
        "values": "enum",
        "schema": "not if then else",
        "schemas": "allOf anyOf oneOf",
    },
    "number": {"number": "minimum maximum exclusiveMinimum exclusiveMaximum", "step": "multipleOf"},
    "string": {"count": "minLength maxLength", "text": "pattern format"},
    "array": {
        "count": "minItems maxItems minContains maxContains",
        "flag": "uniqueItems",
        "schema": "items contains unevaluatedItems",
        "schemas": "prefixItems",
    },
    "object": {
        "count": "minProperties maxProperties",
        "names": "required",
        "schema": "additionalProperties propertyNames unevaluatedProperties",
        "map": "properties patternProperties dependentSchemas",
        "dependencies": "dependencies dependentRequired",
    },
}
KEYWORDS = {
    keyword: (type_name, holds)
    for type_name, groups in _KEYWORDS_BY_TYPE.items()
    for holds, keywords in groups.items()
    for keyword in keywords.split()
}
_VALID: dict[str, tuple[Callable[[Any], bool], str]] = {
    "types": (
        lambda value: all(each in TYPES for each in as_list(value)),
        f"one or more of {', '.join(TYPES)}",
    ),
    "value": (lambda value: True, ""),
    "values": (lambda value: isinstance(value, list), "a list"),
    "number": (lambda value: is_number(value), "a number"),
    "step": (lambda value: is_number(value) and value != 0, "a number other than 0"),
    "count": (lambda value: is_number(value) and value >= 0 and value % 1 == 0, "a whole number"),
    "text": (lambda value: isinstance(value, str), "a string"),
    "flag": (lambda value: isinstance(value, bool), "true or false"),
    "names": (
        lambda value: isinstance(value, list) and all(isinstance(each, str) for each in value),
        "a list of names",
    ),
    "schema": (lambda value: isinstance(value, dict | bool), "a schema"),
    "schemas": (lambda value: isinstance(value, list), "a list of schemas"),
    "map": (lambda value: isinstance(value, dict), "an object"),
    "dependencies": (lambda value: isinstance(value, dict), "an object"),
}


def canonical(schema: Schema) -> list[Schema]:
    """A schema's definitions. Raises RequestError if it is invalid, or past a limit."""
    return _Rewriter().definitions(schema)


def as_document(definitions: list[Schema]) -> dict[str, Any]:
    return reference_to(0) | {"$defs": {str(at): each for at, each in enumerate(definitions)}}


def reference_to(place: int) -> dict[str, Any]:
    return {"$ref": f"{_DEFINITION}{place}"}


def place_of(reference: str) -> int:
    return int(reference.removeprefix(_DEFINITION))


def subschemas(schema: Schema) -> Iterator[dict[str, Any]]:
    """A canonical schema and all that are written inside it, but for true and false."""
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            for keyword in node.keys() & KEYWORDS:
                if (holds := KEYWORDS[keyword][1]) in ("schema", "schemas"):
                    waiting += as_list(node[keyword])
                elif holds in ("map", "dependencies"):
                    waiting += node[keyword].values()


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


class _Rewriter:
    def __init__(self) -> None:
        self._targets: list[tuple[Any, Resolver[Any], Specification[Any]]] = []
        self._places: dict[tuple[int, tuple[str, ...]], int] = {}
        self._is_dynamic = False
        self._written = 0

    def definitions(self, root: Schema) -> list[Schema]:
        self._is_dynamic = any(word in str(root) for word in ("$dynamicAnchor", "$recursiveAnchor"))
        draft = _draft_of(root, drafts.DRAFT202012)
        resource = draft.create_resource(root)
        address = _address_of(root, draft) or ""
        # The registry holds the drafts' own meta-schemas, and has no way to fetch any other.
        registry = REGISTRY.with_resource(address, resource)
        # Indexing the $ids fails on a sloppy schema. Pointers, the usual references, need none.
        try:
            registry = registry.crawl()
        except (AttributeError, TypeError, ValueError):
            registry = REGISTRY.with_resource(address, Specification.OPAQUE.create_resource(root))
        self._place(root, registry.resolver(address), draft)
        # The list grows as references are met.
        return [self._rewrite(*target, is_target=True) for target in self._targets]

    def _place(self, target: Any, resolver: "Resolver[Any]", draft: Specification[Any]) -> int:
        # What a dynamic reference finds depends on the resources that led to it, outermost first.
        scope = [uri for uri, _ in resolver.dynamic_scope()] if self._is_dynamic else []
        key = id(target), tuple(dict.fromkeys(reversed(scope)))
        if key not in self._places:
            self._places[key] = len(self._targets)
            self._targets.append((target, resolver, draft))
        return self._places[key]

    def _rewrite(
        self,
        schema: Any,
        resolver: "Resolver[Any]",
        draft: Specification[Any],
        is_target: bool = False,
    ) -> Schema:
        self._written += 1
        if self._written > _MAX_SUBSCHEMAS:
            raise structure_error("the schema is too large with its references written out")
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise _invalid("a subschema", "an object, true or false")
        draft = _draft_of(schema, draft)
        if not is_target and _address_of(schema, draft):
            resolver = resolver.in_subresource(draft.create_resource(schema))

        def inner(subschema: Any) -> Schema:
            return self._rewrite(subschema, resolver, draft)

        types = ["any", *as_list(schema.get("type", list(TYPES)))]
        types += ["number"] * ("integer" in types)
        written: dict[str, Any] = {}
        for keyword, value in _in_todays_words(schema).items():
            if keyword in _REFERENCES:
                place = self._follow(keyword, value, resolver, draft)
                keyword, value = "allOf", [reference_to(place)]
            elif keyword in KEYWORDS and KEYWORDS[keyword][0] in types:
                value = _rewritten_value(keyword, value, inner)
            else:
                continue
            written[keyword] = written.get(keyword, []) + value if keyword == "allOf" else value
        _check_size(written)
        return _simplified(written)

    def _follow(
        self, keyword: str, reference: Any, resolver: "Resolver[Any]", draft: Specification[Any]
    ) -> int:
        if not isinstance(reference, str):
            raise _invalid(keyword, "a string")
        try:
            if keyword == "$recursiveRef":
                found = drafts.lookup_recursive_ref(resolver)
            else:
                found = resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):
            raise structure_error(
                f"the target of a {keyword} does not exist in the schema, and none is ever fetched"
            ) from None
        return self._place(found.contents, found.resolver, draft)


def _draft_of(schema: Schema, otherwise: Specification[Any]) -> Specification[Any]:
    if isinstance(schema, bool) or not isinstance(address := schema.get("$schema"), str):
        return otherwise
    return next((draft for name, draft in _DRAFTS.items() if name in address), drafts.DRAFT202012)


def _address_of(schema: Schema, draft: Specification[Any]) -> str | None:
    keyword = "id" if draft is drafts.DRAFT4 else "$id"
    has_one = isinstance(schema, dict) and isinstance(schema.get(keyword), str)
    return draft.create_resource(schema).id() if has_one else None


def _in_todays_words(schema: dict[str, Any]) -> dict[str, Any]:
    """In draft 2020-12's spellings. Schemas mix the drafts', whichever they declare."""
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    return schema


def _rewritten_value(keyword: str, value: Any, inner: Callable[[Any], Schema]) -> Any:
    holds = KEYWORDS[keyword][1]
    is_valid, wanted = _VALID[holds]
    if not is_valid(value):
        raise _invalid(keyword, wanted)
    if keyword == "pattern":
        return respelled(value)
    if keyword == "patternProperties":
        respellings: dict[str, Schema] = {}
        for pattern, schema in zip(map(respelled, value), map(inner, value.values()), strict=True):
            is_new = pattern not in respellings
            respellings[pattern] = schema if is_new else {"allOf": [respellings[pattern], schema]}
        return respellings
    match holds:
        case "schema":
            return inner(value)
        case "schemas":
            return [*map(inner, value)]
        case "map":
            return {name: inner(schema) for name, schema in value.items()}
        case "dependencies":
            return {
                name: _rewritten_value("required", need, inner)
                if keyword == "dependentRequired" or isinstance(need, list)
                else inner(need)
                for name, need in value.items()
            }
        case "names" | "types":
            return [*dict.fromkeys(as_list(value))]
        case "count":
            return min(int(value), 2**63 - 1)
        case "step":
            return abs(value)
    return value


def _simplified(schema: dict[str, Any]) -> Schema:
    """Without the empty lists that the draft forbids, and with a lone reference as itself."""
    if any(schema.get(keyword) == [] for keyword in ("type", "anyOf", "oneOf")):
        return False
    schema = {k: v for k, v in schema.items() if v != [] or k not in ("allOf", "prefixItems")}
    if schema.keys() == {"allOf"} and len(schema["allOf"]) == 1:
        return schema["allOf"][0]
    return schema or True


def _check_size(schema: dict[str, Any]) -> None:
    properties, required = schema.get("properties", ()), set(schema.get("required", ()))
    if len(properties) > MAX_PROPERTIES:
        raise structure_error(f"an object may list {MAX_PROPERTIES} properties at most")
    run = 0
    for name in properties:
        run = 0 if name in required else run + 1
        if run > MAX_OPTIONAL_PROPERTIES:
            raise structure_error(
                f"an object may list {MAX_OPTIONAL_PROPERTIES} optional properties in a row at most"
            )


def _invalid(what: str, wanted: str) -> Exception:
    return structure_error(f"the schema is invalid: {what} should be {wanted}")
