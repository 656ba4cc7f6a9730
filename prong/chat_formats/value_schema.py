"""What a tool's schema says of one value in its arguments. Only that tells 1 from "1"."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from prong.chat_formats.schemas import listed, plain_text, target

Node = dict[str, Any]
# The schemas that one node gives a member or an item.
_Find = Callable[[Node], list[Any]]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY_TYPE = frozenset(_TYPE_NAMES.values())
# People write Python's names for types too.
_SPELLINGS = {kind.__name__: name for kind, name in _TYPE_NAMES.items()}
# A longer chain of references says nothing of a type.
_MAX_DEPTH = 64
_UNIONS = ("anyOf", "oneOf")


def type_name(value: Any) -> str:
    """A value's JSON type. A whole number is an integer, however it is written."""
    return "integer" if type(value) is float and value.is_integer() else _TYPE_NAMES[type(value)]


class ValueSchema:
    """The schemas in `root` that may apply to a value. With none, nothing is known of it.

    `is_open`: under some alternative none of them applies, so a value of any type may be valid.
    """

    def __init__(self, root: Node, nodes: list[Node], is_open: bool = False) -> None:
        self._root, self._nodes = root, nodes
        self.is_known, self.is_open = bool(nodes), is_open
        # By key or index. Unlisted keys share one, and so do the items of a long list.
        self._children: dict[str | int | None, ValueSchema] = {}

    @cached_property
    def types(self) -> frozenset[str]:
        """Every type that these schemas allow, and perhaps more."""
        known: dict[int, frozenset[str]] = {}
        types = [self._types(node, known, 0) for node in self._nodes]
        return frozenset().union(*types) or ANY_TYPE

    @property
    def is_plain_text(self) -> bool:
        """Whether the syntaxes that have raw strings write this value as one."""
        return all(plain_text(node, self._root) for node in self._nodes)

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(key for part in self._parts for key in _mapping(part, "properties"))

    def member(self, key: str) -> "ValueSchema":
        listed_key = key if key in self.keys else None
        return self._child(listed_key, "object", partial(_member_schemas, listed_key))

    def item(self, index: int) -> "ValueSchema":
        index = min(index, self._most_placed)
        return self._child(index, "array", partial(_item_schemas, index))

    def given(self, key: str, value: Any) -> "ValueSchema":
        """This object's schema, less the alternatives that one of its members rules out."""
        parts = [part for part in self._parts if _admits(part, key, value)]
        if not any(key in _mapping(part, "properties") for part in parts):
            return self
        narrowed = ValueSchema(self._root, self._nodes, self.is_open)
        narrowed._parts, narrowed.keys = parts, self.keys
        return narrowed

    def _child(self, place: str | int | None, kind: str, find: _Find) -> "ValueSchema":
        if place not in self._children:
            nodes = [node for part in self._parts for node in find(part) if isinstance(node, dict)]
            self._children[place] = (
                ValueSchema(self._root, nodes, self.is_open or not self._always_binds(kind, find))
                if nodes
                else UNKNOWN
            )
        return self._children[place]

    def _always_binds(self, kind: str, find: _Find) -> bool:
        """Whether every alternative that is of this `kind` has a schema for the child."""
        types: dict[int, frozenset[str]] = {}
        known: dict[int, bool] = {}

        def binds(node: Any, depth: int) -> bool:
            if not isinstance(node, dict) or depth > _MAX_DEPTH:
                return node is False
            if id(node) not in known:
                known[id(node)] = False  # For a node that refers to itself.
                own, unions = find(node), filter(None, (listed(node.get(k)) for k in _UNIONS))
                known[id(node)] = (
                    (bool(own) and True not in own)
                    or kind not in self._types(node, types, 0)
                    or any(binds(part, depth + 1) for part in self._conjuncts(node))
                    or any(all(binds(each, depth + 1) for each in union) for union in unions)
                )
            return known[id(node)]

        return all(binds(node, 0) for node in self._nodes)

    @cached_property
    def _most_placed(self) -> int:
        return max((len(_placed_items(part)) for part in self._parts), default=0)

    @cached_property
    def _parts(self) -> list[Node]:
        """The nodes, and all that they refer to or are composed of."""
        parts: dict[int, Node] = {}
        waiting = list(self._nodes)
        while waiting:
            node = waiting.pop()
            if isinstance(node, dict) and id(node) not in parts:
                parts[id(node)] = node
                waiting += self._conjuncts(node)
                for keyword in (*_UNIONS, "then", "else"):
                    waiting += listed(node.get(keyword))
        return list(parts.values())

    def _types(self, node: Any, known: dict[int, frozenset[str]], depth: int) -> frozenset[str]:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return ANY_TYPE
        if id(node) not in known:
            known[id(node)] = ANY_TYPE  # For a node that refers to itself.
            types = _own_types(node)
            for part in self._conjuncts(node):
                types &= self._types(part, known, depth + 1)
            for branches in filter(None, (listed(node.get(keyword)) for keyword in _UNIONS)):
                types &= {t for each in branches for t in self._types(each, known, depth + 1)}
            known[id(node)] = types | {"null"} if node.get("nullable") is True else types
        return known[id(node)]

    def _conjuncts(self, node: Node) -> Iterator[Any]:
        yield from listed(node.get("allOf"))
        yield target(node.get("$ref"), self._root)


def _mapping(node: Node, keyword: str) -> Node:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}


def _member_schemas(key: str | None, node: Node) -> list[Any]:
    """`key` is None for one that no part of the schema lists."""
    if key is not None and key in (properties := _mapping(node, "properties")):
        return [properties[key]]
    # A caller's patterns are not run: any of them may apply.
    others = [node.get("additionalProperties", True), *_mapping(node, "patternProperties").values()]
    if key is None:
        return [] if others[0] is True else others
    # A listed key takes its type only from where it is listed.
    return others if others == [False] else []


def _placed_items(node: Node) -> list[Any]:
    # Before draft 2020, a tuple's items were a list under "items".
    placed = node.get("prefixItems", node.get("items"))
    return placed if isinstance(placed, list) else []


def _item_schemas(index: int, node: Node) -> list[Any]:
    if index < len(placed := _placed_items(node)):
        return [placed[index]]
    return [node["items"]] if isinstance(node.get("items"), dict | bool) else []


def _options(node: Any) -> list[Any]:
    if not isinstance(node, dict):
        return []
    return [node["const"]] if "const" in node else listed(node.get("enum"))


def _own_types(node: Node) -> frozenset[str]:
    names = [str(name).lower() for name in listed(node.get("type"))]
    types = {_SPELLINGS.get(name, name) for name in names} & ANY_TYPE
    if "number" in types:
        types.add("integer")
    return frozenset(types or map(type_name, _options(node))) or ANY_TYPE


def _admits(part: Node, key: str, value: Any) -> bool:
    properties = _mapping(part, "properties")
    if key not in properties:
        return part.get("additionalProperties") is not False
    options = _options(properties[key])
    return not options or value in options


UNKNOWN = ValueSchema({}, [])
