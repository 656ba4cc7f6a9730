"""Errors as Anthropic's clients read them."""

import orjson

from prong.anthropic.message_fields import MESSAGE_NAMES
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
    worded = {"type": _TYPES.get(status, "invalid_request_error"), "message": details["message"]}
    body = orjson.dumps({"type": "error", "error": worded})
    return ErrorReply(status, body, lambda _: named_event("error", error=worded))
