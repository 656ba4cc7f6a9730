"""The routes, as the queue and the HTTP server both call them."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import orjson

from prong.chat_formats import detect_format
from prong.jobs.api_call import ApiCall
from prong.openai.chat import translate_chat
from prong.openai.chat_fields import ChatFields
from prong.openai.completions import CompletionFields, translate_completion
from prong.openai.envelope import ServedModel
from prong.openai.errors import StatusError
from prong.openai.fields import CallFields
from prong.service.off_loop import parsed
from prong.service.replies import ApiReply, Translation, reply
from prong.service.tally import Tally
from prong.service.transport import Transport
from prong.serving import Serving

if TYPE_CHECKING:
    from prong.engine.engine import Engine

CHAT, MODELS = "/v1/chat/completions", "/v1/models"

_Translate = Callable[[ServedModel, Any, dict[str, Any]], Awaitable[Translation]]
# The routes that generate: the fields of each one's body, and what makes a native job of them.
_GENERATING: dict[str, tuple[type[CallFields], _Translate]] = {
    CHAT: (ChatFields, translate_chat),
    "/v1/completions": (CompletionFields, translate_completion),
}
METHODS = dict.fromkeys(_GENERATING, "POST") | {MODELS: "GET"}


class Api:
    """OpenAI's API over one engine: it routes a call, runs it and returns the reply."""

    def __init__(
        self, engine: Engine, serving: Serving, transport: Transport, preparing: Tally | None = None
    ) -> None:
        """Finds the model's chat format. Raises StartupError for a parser that Prong lacks."""
        self.transport, self._preparing = transport, preparing or Tally()
        chat_format = detect_format(engine.tokenizer, serving.tool_parser, serving.reasoning_parser)
        self._model = ServedModel(engine, chat_format, next(iter(serving.model_names), "prong"))
        self._known_names = {name.casefold() for name in serving.model_names}
        self._created = int(time.time())

    async def reply(self, call: ApiCall) -> ApiReply:
        """A call's JSON text, or its events. Raises RequestError, as the stream may too."""
        route, model = find_route(call.route)
        if route is None:
            raise StatusError(
                404, "route", f"is not served; the routes are {', '.join(METHODS)}", "unknown_url"
            )
        if call.method not in (None, METHODS[route]):
            raise StatusError(405, "method", f"should be {METHODS[route]} for {route}")
        if route == MODELS:
            self._check_model(model)
            return orjson.dumps(
                self._card() if model else {"object": "list", "data": [self._card()]}
            )
        body_type, translate = _GENERATING[route]
        with self._preparing:
            fields, native = await parsed(body_type.split, call.body)
            self._check_model(fields.model)
            translation = await translate(self._model, fields, native)
        return await reply(self._model.engine, translation, self.transport)

    def _check_model(self, name: str | None) -> None:
        # RunPod's console lower-cases some model names.
        if name and self._known_names and name.casefold() not in self._known_names:
            problem = f"is not served here; this endpoint serves {self._model.name}"
            raise StatusError(404, "model", problem, "model_not_found")

    def _card(self) -> dict[str, Any]:
        return {
            "id": self._model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "prong",
            "max_model_len": self._model.engine.max_model_len,
        }


def find_route(path: str) -> tuple[str | None, str | None]:
    """The route, if it is served, and the model that a path under `/v1/models/` names."""
    path = path.partition("?")[0].removeprefix("/openai").rstrip("/")
    if path.startswith(MODELS + "/"):
        return MODELS, path.removeprefix(MODELS + "/")
    return path if path in METHODS else None, None
