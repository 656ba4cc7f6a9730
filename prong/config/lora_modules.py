"""LORA_MODULES, in each form that vLLM takes."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

_FORMS = 'should list adapters as name=path, or in JSON as [{"name": ..., "path": ...}]'
# Before each name=path but the first.
_SEPARATOR = re.compile(r"[,\s]+(?=[^,\s=]+=)")


def _pairs(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{_FORMS}, and is not valid JSON ({error})") from None
    if isinstance(value, str):
        for each in _SEPARATOR.split(value.strip(", \n")):
            name, _, path = each.partition("=")
            yield name, path
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _pairs(each)
    elif not isinstance(value, Mapping):
        raise ValueError(_FORMS)
    elif "name" in value or "path" in value:
        yield value.get("name"), value.get("path")
    else:
        yield from value.items()


def _by_name(value: Any) -> dict[str, str]:
    adapters: dict[str, tuple[str, str]] = {}
    for name, given in _pairs(value):
        path = os.fspath(given) if isinstance(given, os.PathLike) else given
        if not all(isinstance(each, str) and each.strip() for each in (name, path)):
            raise ValueError(_FORMS)
        # A job's `model` may be in any case.
        if (key := name.strip().casefold()) in adapters:
            raise ValueError(f"has two adapters named {name}")
        adapters[key] = name.strip(), path.strip()
    return dict(adapters.values())


LoraModules = Annotated[dict[str, str], BeforeValidator(_by_name)]
