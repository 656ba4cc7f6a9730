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


def chosen_name(tool_choice: ToolChoice, schemas: Schemas) -> str | None:
    if tool_choice in (None, "auto", "none", "required"):
        return None
    name = _name_of(tool_choice)
    if name not in schemas:
        raise RequestError(
            "tool_choice", 'should be "auto", "none", "required" or a function listed in tools'
        )
    return name


def _name_of(tool: Any) -> str | None:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) else None
