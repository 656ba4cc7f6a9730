"""OpenAI's `tools` and `tool_choice`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from prong.chat_formats.syntax import NAME_CHARS
from prong.engine.errors import RequestError

Tools = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any] | None
Schemas = dict[str, dict[str, Any]]

_NAME = re.compile(f"[{NAME_CHARS}]+")
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def schemas_by_name(tools: Tools) -> Schemas:
    schemas: Schemas = {}
    for at, tool in enumerate(tools):
        name = _name_of(tool)
        if name is None or not _NAME.fullmatch(name):
            raise RequestError(
                f"tools[{at}]", "needs a function whose name has only letters, digits and _ - . : /"
            )
        if name in schemas:
            raise RequestError(f"tools[{at}]", "has the name of an earlier tool; rename one")
        schema = tool["function"].get("parameters") or _NO_PARAMETERS
        if not isinstance(schema, dict):
            raise RequestError(f"tools[{at}]", "parameters should be a JSON schema, as an object")
        schemas[name] = schema | {"type": "object"}
    return schemas


def has_strict_tool(tools: Tools) -> bool:
    return any(tool["function"].get("strict") for tool in tools)


def allowed_tools(tools: Tools | None, tool_choice: ToolChoice) -> tuple[Tools | None, ToolChoice]:
    """The tools that may be called, and the choice among them. The model is still shown all."""
    if not isinstance(tool_choice, Mapping) or tool_choice.get("type") != "allowed_tools":
        return tools, tool_choice
    given = tool_choice.get("allowed_tools")
    mode, listed = map(given.get, ("mode", "tools")) if isinstance(given, dict) else (None, None)
    if mode not in ("auto", "required") or not isinstance(listed, list):
        raise RequestError(
            "tool_choice", 'allowed_tools needs a mode, "auto" or "required", and a list of tools'
        )
    names, known = set(map(_name_of, listed)), schemas_by_name(tools or ())
    if not names <= known.keys():
        raise RequestError("tool_choice", "allowed_tools should name functions listed in tools")
    allowed = [tool for tool in tools or () if _name_of(tool) in names]
    if mode == "auto" and len(allowed) < len(known):
        # Only a grammar keeps the model from the others.
        allowed = [{**tool, "function": tool["function"] | {"strict": True}} for tool in allowed]
    return allowed, mode


def chosen_name(tool_choice: ToolChoice, schemas: Schemas) -> str | None:
    if tool_choice in (None, "auto", "none", "required"):
        return None
    name = _name_of(tool_choice)
    if name not in schemas:
        raise RequestError(
            "tool_choice",
            'should be "auto", "none", "required", allowed_tools or a function listed in tools',
        )
    return name


def _name_of(tool: Any) -> str | None:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) else None
