"""Every route, as the queue and the HTTP server both call them."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from prong.anthropic.errors import anthropic_error
from prong.anthropic.message_fields import MessageFields
from prong.anthropic.messages import count_tokens, translate_message
from prong.chat_formats import detect_format
from prong.engine.errors import EngineStoppedError
from prong.jobs.api_call import ApiCall
from prong.openai.chat import translate_chat
from prong.openai.chat_fields import ChatFields
from prong.openai.completions import CompletionFields, translate_completion
from prong.openai.envelope import ServedModel
from prong.openai.errors import ErrorReply, StatusError, error_reply
from prong.openai.fields import CallFields
from prong.openai.response_fields import SEND_IT_ALL, ResponseFields
from prong.openai.responses import count_input_tokens, response_error, translate_response
from prong.openai.tokens import DetokenizeFields, TokenizeFields, detokenize, tokenize
from prong.service.job_log import JobLog
from prong.service.metrics import engine_page
from prong.service.off_loop import parsed
from prong.service.replies import ApiReply, Translation, reply
from prong.service.tally import Tally
from prong.service.transport import Transport
from prong.serving import ModelNames, Serving

if TYPE_CHECKING:
    from prong.engine.engine import Engine

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
MODELS, HEALTH, METRICS = "/v1/models", "/health", "/metrics"


class _Posted(NamedTuple):
    """A route that takes a body: its fields, and what makes a job of them or answers at once."""

    fields: type[CallFields]
    answer: Callable[[ServedModel, Any, dict[str, Any]], Awaitable[Translation | dict[str, Any]]]


_POSTED = {
    CHAT: _Posted(ChatFields, translate_chat),
    "/v1/completions": _Posted(CompletionFields, translate_completion),
    RESPONSES: _Posted(ResponseFields, translate_response),
    f"{RESPONSES}/input_tokens": _Posted(ResponseFields, count_input_tokens),
    MESSAGES: _Posted(MessageFields, translate_message),
    f"{MESSAGES}/count_tokens": _Posted(MessageFields, count_tokens),
    "/tokenize": _Posted(TokenizeFields, tokenize),
    "/detokenize": _Posted(DetokenizeFields, detokenize),
}
METHODS = dict.fromkeys(_POSTED, "POST") | dict.fromkeys((MODELS, HEALTH, METRICS), "GET")
# The APIs that word their errors in their own way, on every path under theirs.
_ERRORS = {RESPONSES: response_error, MESSAGES: anthropic_error}


class Api:
    """The APIs over one engine: it routes a call, runs it and returns the reply."""

    def __init__(
        self, engine: Engine, serving: Serving, transport: Transport, preparing: Tally | None = None
    ) -> None:
        """Finds the model's chat format. Raises StartupError for a parser that Prong lacks."""
        self.transport, self._preparing = transport, preparing or Tally()
        chat_format = detect_format(engine.tokenizer, serving.tool_parser, serving.reasoning_parser)
        self._names = ModelNames(engine.config, serving.model_names)
        self._model = ServedModel(engine, chat_format, self._names.base)
        self._created = int(time.time())

    async def reply(self, call: ApiCall) -> ApiReply:
        """A call's JSON text, or its events. Raises RequestError, as the stream may too."""
        route, model = find_route(call.route)
        JobLog.unstarted().route = route
        if route is None:
            is_stored = _bare(call.route).startswith((RESPONSES, "/v1/conversations"))
            advice = SEND_IT_ALL if is_stored else f"the routes are {', '.join(METHODS)}"
            raise StatusError(404, "route", f"is not served; {advice}", "unknown_url")
        if call.method not in (None, METHODS[route]):
            raise StatusError(405, "method", f"should be {METHODS[route]} for {route}")
        if route not in _POSTED:
            return self._page(route, model)
        body_type, answer = _POSTED[route]
        with self._preparing:
            fields, native = await parsed(body_type.split, call.body)
            adapter = self._names.adapter(fields.model)
            served = self._model._replace(name=adapter) if adapter else self._model
            answered = await answer(served, fields, native | {"model": adapter})
        if isinstance(answered, dict):
            return orjson.dumps(answered)
        return await reply(self._model.engine, answered, self.transport)

    def _page(self, route: str, model: str | None) -> bytes:
        engine = self._model.engine
        if route == METRICS:
            return orjson.dumps(engine_page(engine).decode())
        if route == HEALTH:
            if engine.failure:
                raise EngineStoppedError(engine.failure)
            return orjson.dumps({"status": "ok"})
        if model:
            return orjson.dumps(self._card(self._names.adapter(model) or self._names.base))
        return orjson.dumps({"object": "list", "data": [*map(self._card, self._names.listed)]})

    def _card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "prong",
            "max_model_len": self._model.engine.max_model_len,
        } | ({} if name == self._names.base else {"parent": self._names.base})


def find_route(path: str) -> tuple[str | None, str | None]:
    """The route, if it is served, and the model that a path under `/v1/models/` names."""
    path = _bare(path)
    if path.startswith(MODELS + "/"):
        return MODELS, path.removeprefix(MODELS + "/")
    return path if path in METHODS else None, None


def route_error(path: str, error: Exception) -> ErrorReply:
    """An error as the clients of the API at `path` read it."""
    api = "/".join(_bare(path).split("/")[:3])
    return _ERRORS.get(api, error_reply)(error)


def _bare(path: str) -> str:
    return path.partition("?")[0].removeprefix("/openai").rstrip("/")
