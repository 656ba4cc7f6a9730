"""A model's JSON files, read so that every fault names its file and field."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import StartupError


@dataclass(frozen=True)
class JsonFields:
    """A JSON object with typed getters. Null counts as absent, and no default means required."""

    path: Path
    values: Mapping[str, Any]

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(name, default)
        if type(value) not in (int, float) or not least <= value < math.inf or value % 1:
            raise self.invalid(name, f"a whole number of at least {least}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not math.isfinite(value):
            raise self.invalid(name, "a number")
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.number(name, default)
        if value <= 0:
            raise self.invalid(name, "above zero")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._get(name, default)
        if value not in (True, False):
            raise self.invalid(name, "true or false")
        return bool(value)

    def listed(self, name: str, kind: type) -> list[Any]:
        """A field that may hold nothing, one value or a list of them."""
        value = self._get(name, [])
        items = value if isinstance(value, list) else [value]
        if any(type(item) is not kind for item in items):
            raise self.invalid(name, f"a list of {kind.__name__}")
        return items

    def section(self, name: str) -> Mapping[str, Any]:
        value = self._get(name, {})
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return value

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def updated(self, values: Mapping[str, Any]) -> "JsonFields":
        return JsonFields(self.path, {**self.values, **values})

    def invalid(self, name: str, expected: str) -> StartupError:
        found = repr(self.values.get(name))[:60]
        return StartupError(f"{self.path}: {name} must be {expected}, not {found}")

    def _get(self, name: str, default: Any) -> Any:
        return self.values[name] if self.has(name) else default


def read_fields(path: Path) -> JsonFields:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return JsonFields(path, values)
