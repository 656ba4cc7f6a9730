"""Errors as OpenAI's clients read them."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import orjson

from prong.engine.errors import (
    ContextTooLongError,
    EngineStoppedError,
    InternalError,
    RequestError,
    as_request_error,
    error_line,
)
from prong.serving import UnknownModelError

# The status and code of each type. A type that is not listed has those of its nearest base.
_STATUSES: dict[type, tuple[int, str | None]] = {
    RequestError: (400, None),
    # Agent libraries shorten their history when they see this code.
    ContextTooLongError: (400, "context_length_exceeded"),
    UnknownModelError: (404, "model_not_found"),
    InternalError: (500, None),
    EngineStoppedError: (503, None),
}


class StatusError(RequestError):
    """A refusal that only HTTP has, such as a wrong key or route, with its own status."""

    def __init__(self, status: int, field: str, problem: str, code: str | None = None) -> None:
        super().__init__(field, problem)
        self.status = status
        self.code = code


class ErrorReply(NamedTuple):
    """An error's HTTP status and JSON body. `event` is its form after so many of a stream's."""

    status: int
    body: bytes
    event: Callable[[int], bytes]


def error_reply(error: Exception) -> ErrorReply:
    status, details = error_details(error, {})
    body = orjson.dumps({"error": details})
    return ErrorReply(status, body, lambda _: b"data: " + body + b"\n\n")


def error_details(error: Exception, names: Mapping[str, str]) -> tuple[int, dict[str, Any]]:
    """The status, and OpenAI's error object. `names` has a route's own for the chat's fields."""
    error = as_request_error(error)
    if isinstance(error, StatusError):
        status, code = error.status, error.code
    else:
        status, code = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    # What follows the name is a path in the chat, which the caller never saw.
    field = names.get(re.split(r"[.\[]", error.field)[0], error.field)
    return status, {
        "message": error_line(error).replace(f"{error.field}:", f"{field}:", 1),
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": None if status >= 500 else field,
        "code": code,
    }
