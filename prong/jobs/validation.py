"""The rules that every object of a job follows, and pydantic's errors as one plain line."""

from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from prong.engine.errors import FieldError, RequestError
from prong.jobs.unknown_fields import Screen, ignore_unknown, shown_name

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
# The kinds of error whose wording is not fixed.
_MAY_QUOTE = ("value_error", "assertion_error", "union_tag_invalid")


class Fields(BaseModel):
    """An object in which null means the default."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _screened(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        screen: Screen = info.context or ignore_unknown
        try:
            return screen(given, cls.field_names())
        except FieldError as unknown:
            context = {"name": unknown.field, "problem": unknown.problem}
            raise PydanticCustomError("unknown_field", "{problem}", context) from None

    @classmethod
    @cache
    def field_names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @classmethod
    def parse(cls, given: Any, screen: Screen = ignore_unknown) -> Self:
        """`screen` deals with unknown fields, here and in the objects inside."""
        try:
            return cls.model_validate(given, context=screen)
        except ValidationError as error:
            kind = RequestError if error.errors()[0]["type"] in _MAY_QUOTE else FieldError
            raise kind(*first_problem(error)) from None


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The first field at fault and its problem. Neither repeats the value that was given."""
    first = error.errors(include_url=False, include_input=False)[0]
    context = first.get("ctx", {})
    steps = [step for step in first["loc"] if step != "[key]"]
    path = "".join(f"[{at}]" if isinstance(at, int) else f".{shown_name(at)}" for at in steps)
    if first["type"] == "unknown_field":
        path += f".{context['name']}"
    wording = _WORDING.get(first["type"])
    problem = wording.format(**context) if wording else first["msg"].removeprefix("Input ")
    return path.removeprefix(".") or "input", problem
