"""Errors as OpenAI's clients read them."""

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

# The status and code of each type. A type that is not listed has those of its nearest base.
_STATUSES: dict[type, tuple[int, str | None]] = {
    RequestError: (400, None),
    # Agent libraries shorten their history when they see this code.
    ContextTooLongError: (400, "context_length_exceeded"),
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
    """An error's HTTP status and JSON body. `event` is its form inside a stream."""

    status: int
    body: bytes

    @property
    def event(self) -> bytes:
        return b"data: " + self.body + b"\n\n"


def error_reply(error: Exception) -> ErrorReply:
    error = as_request_error(error)
    if isinstance(error, StatusError):
        status, code = error.status, error.code
    else:
        status, code = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    details: dict[str, Any] = {
        "message": error_line(error),
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": None if status >= 500 else error.field,
        "code": code,
    }
    return ErrorReply(status, orjson.dumps({"error": details}))
