"""Errors as OpenAI's clients read them."""

from typing import Any, NamedTuple

import orjson

from prong.engine.errors import (
    EngineStoppedError,
    InternalError,
    RequestError,
    as_request_error,
    error_line,
)

# Agent libraries shorten their history when they see this code.
_TOO_LONG = "context_length_exceeded"


class StatusError(RequestError):
    """A refusal whose HTTP status is not 400."""

    def __init__(self, status: int, field: str, problem: str, code: str | None = None) -> None:
        super().__init__(field, problem)
        self.status = status
        self.code = code


class ErrorReply(NamedTuple):
    status: int
    body: bytes

    @property
    def event(self) -> bytes:
        return b"data: " + self.body + b"\n\n"


def error_reply(error: Exception) -> ErrorReply:
    error = as_request_error(error)
    status, code = 400, None
    if isinstance(error, StatusError):
        status, code = error.status, error.code
    elif isinstance(error, EngineStoppedError):
        status = 503
    elif isinstance(error, InternalError):
        status = 500
    elif error.problem.endswith("set truncate_prompt_tokens"):
        code = _TOO_LONG
    details: dict[str, Any] = {
        "message": error_line(error),
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": None if status >= 500 else error.field,
        "code": code,
    }
    return ErrorReply(status, orjson.dumps({"error": details}))
