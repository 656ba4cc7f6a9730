"""The kinds of value that a job's fields hold."""

import math
from functools import partial
from typing import Annotated, Any, TypeVar

import orjson
from pydantic import AfterValidator, BeforeValidator, Field

from prong.jobs import limits

MAX_INT32 = 2**31 - 1

_Item = TypeVar("_Item")


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _screen_ids(most: int, value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if len(value) > most:
        raise ValueError(f"should have at most {most:,} entries")
    # One pass in C: a validator for each id would take ten times as long.
    if bool in set(map(type, value)):
        raise ValueError("token ids should be integers, not true or false")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def json_text(value: Any) -> bytes:
    """A free-form value as strict JSON, its keys in their order. ValueError if it is not that."""
    level, count = [value], 1
    for _ in range(limits.MAX_JSON_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list | tuple):
                inner += item
            elif isinstance(item, float) and not math.isfinite(item):
                raise ValueError("should hold only finite numbers")
        level, count = inner, count + len(inner)
        if count > limits.MAX_JSON_VALUES:
            raise ValueError(f"should hold at most {limits.MAX_JSON_VALUES:,} values")
        if not level:
            break
    else:
        raise ValueError(f"should nest at most {limits.MAX_JSON_DEPTH} levels deep")
    try:
        text = orjson.dumps(value)
    except orjson.JSONEncodeError:
        raise ValueError(
            "should be plain JSON, with no lone surrogate and no integer past 64 bits"
        ) from None
    if len(text) > limits.MAX_JSON_BYTES:
        raise ValueError(f"should take at most {limits.MAX_JSON_BYTES // 10**6} MB as JSON")
    return text


def checked_json(value: _Item) -> _Item:
    json_text(value)
    return value


# Goes after a number's bounds, so that pydantic checks those natively.
NOT_BOOL = BeforeValidator(_refuse_bool)
# Lets a single string stand for a list of one.
ONE_OR_MANY = BeforeValidator(_listed)

# Stops at the first bad entry, where pydantic would describe a million.
Many = Annotated[list[_Item], Field(fail_fast=True)]
# Any constraint makes pydantic read the string, which is what refuses a lone surrogate.
Text = Annotated[str, Field(min_length=0)]
Count = Annotated[int, Field(ge=0), NOT_BOOL]
TokenId = Annotated[int, Field(ge=0, le=MAX_INT32)]
TokenIds = Annotated[Many[TokenId], BeforeValidator(partial(_screen_ids, limits.MAX_TOKEN_IDS))]
TokenSet = Annotated[Many[TokenId], BeforeValidator(partial(_screen_ids, limits.MAX_TOKEN_SET))]
JsonObject = Annotated[dict[Any, Any], AfterValidator(checked_json)]
