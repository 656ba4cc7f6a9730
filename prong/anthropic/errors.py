"""Errors as Anthropic's clients read them."""

import orjson

from prong.anthropic.message_fields import MESSAGE_NAMES
from prong.engine.errors import ContextTooLongError
from prong.openai.errors import ErrorReply, error_details
from prong.service.block_replies import named_event

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def anthropic_error(error: Exception) -> ErrorReply:
    status, details = error_details(error, MESSAGE_NAMES)
    message = details["message"]
    if isinstance(error, ContextTooLongError):
        # Anthropic's words, by which its clients know to shorten their history.
        message = f"prompt is too long: {message}"
    worded = {"type": _TYPES.get(status, "invalid_request_error"), "message": message}
    body = orjson.dumps({"type": "error", "error": worded})
    return ErrorReply(status, body, named_event("error", error=worded))
