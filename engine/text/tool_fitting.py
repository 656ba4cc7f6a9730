"""Rewording tools for a template that would refuse them, or show only part of their schemas."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\(?:U[0-9a-f]{8}|u[0-9a-f]{4}|x[0-9a-f]{2}|.)")
NO_PARAMETERS = {"type": "object", "properties": {}}


def fitted_tools(tools: list[Any], render: Callable[[list[Any]], str | None]) -> list[Any]:
    """`tools`, each in the first of its forms whose every word the template shows."""

    def shows(forms: list[Any], originals: list[Any]) -> bool:
        prompt = render(forms) or ""
        shown = {*_WORD.findall(prompt), *_WORD.findall(_ESCAPE.sub(" ", prompt))}
        return shown.issuperset(_WORD.findall(" ".join(_tool_texts(originals))))

    is_known = all(isinstance(t, dict) and isinstance(t.get("function"), dict) for t in tools)
    if not is_known or shows(tools, tools):
        return tools
    return [next((f for f in _forms(tool) if shows([f], [tool])), tool) for tool in tools]


def _forms(tool: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield tool
    given = tool["function"]
    description, schema = given.get("description") or "", given.get("parameters") or NO_PARAMETERS
    whole = given | {"description": description, "parameters": schema}
    yield tool | {"function": whole}
    # Some templates translate a schema, and know only part of the language.
    spelled = f"{description} Arguments, as a JSON schema: {json.dumps(schema, ensure_ascii=False)}"
    whole = whole | {"description": spelled.lstrip()}
    yield tool | {"function": whole}
    names = schema.get("properties") if isinstance(schema, dict) else None
    bare = {name: {"type": "any"} for name in names} if isinstance(names, dict) else {}
    yield tool | {"function": whole | {"parameters": NO_PARAMETERS | {"properties": bare}}}


def _tool_texts(tools: list[Any]) -> Iterator[str]:
    """What a model cannot guess: the names, descriptions and options."""
    waiting: list[Any] = []
    for tool in tools:
        function = tool["function"]
        yield from (str(function.get(key) or "") for key in ("name", "description"))
        if isinstance(schema := function.get("parameters"), dict):
            # The whole's own description says again what the tool's does.
            waiting.append(schema | {"description": None})
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            for key, value in node.items():
                if key == "properties" and isinstance(value, dict):
                    yield from value
                    waiting += value.values()
                elif key in ("description", "const", "enum") and not isinstance(value, dict):
                    texts = value if isinstance(value, list) else [value]
                    yield from (text for text in texts if isinstance(text, str))
                elif key not in ("default", "examples"):
                    waiting.append(value)
