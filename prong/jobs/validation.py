"""The rules that every object of a job follows, and pydantic's errors as one plain line."""

import difflib
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from prong.engine.errors import RequestError

_SHOWN_NAME_CHARS = 48

_WORDING = {
    "dict_type": "should be an object",
    "model_type": "should be an object",
    "list_type": "should be a list",
    "int_parsing": "should be an integer",
    "int_from_float": "should be an integer",
    "int_parsing_size": "is too large",
    "float_parsing": "should be a number",
    "bool_parsing": "should be true or false",
    "bool_type": "should be true or false",
    "missing": "is required",
    "string_type": "should be a string",
    "string_unicode": "should be valid Unicode, with no lone surrogate",
    "too_long": "should have at most {max_length:,} entries",
    "too_short": "should not be empty",
    "string_too_long": "should have at most {max_length:,} characters",
    "string_too_short": "should not be empty",
    "value_error": "{error}",
}


class Fields(BaseModel):
    """An object in which null means the default and an unknown field is an error."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if unknown := find_unknown(given, cls.field_names()):
            context = {"name": unknown.field, "problem": unknown.problem}
            raise PydanticCustomError("unknown_field", "{problem}", context)
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    @cache
    def field_names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @classmethod
    def parse(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise RequestError(*first_problem(error)) from None


def find_unknown(given: Mapping[Any, Any], known: Collection[str]) -> RequestError | None:
    for name in given:
        if name not in known:
            shown = _shown(name)
            [nearest] = difflib.get_close_matches(shown.lower(), known, n=1, cutoff=0)
            return RequestError(shown, f"unknown field; the nearest known one is {nearest}")
    return None


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The first field at fault and its problem. Neither repeats the value that was given."""
    first = error.errors(include_url=False, include_input=False)[0]
    context = first.get("ctx", {})
    steps = [step for step in first["loc"] if step != "[key]"]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{_shown(step)}" for step in steps)
    if first["type"] == "unknown_field":
        path += f".{context['name']}"
    wording = _WORDING.get(first["type"])
    problem = wording.format(**context) if wording else first["msg"].removeprefix("Input ")
    return path.removeprefix(".") or "input", problem


def _shown(name: object) -> str:
    """A caller's key, made short and printable."""
    return ascii(str(name)[:_SHOWN_NAME_CHARS])[1:-1] or '""'
