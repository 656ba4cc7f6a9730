"""The routes, as the queue and the HTTP server both call them."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import orjson

from prong.chat_formats import detect_format
from prong.jobs.api_call import ApiCall
from prong.openai.chat import translate_chat
from prong.openai.chat_fields import ChatFields
from prong.openai.completions import CompletionFields, translate_completion
from prong.openai.errors import StatusError
from prong.openai.fields import CallFields
from prong.openai.replies import Replier
from prong.service.off_loop import parsed
from prong.service.submission import Preparing
from prong.service.transport import Transport
from prong.serving import Serving

if TYPE_CHECKING:
    from prong.engine.engine import Engine

CHAT, COMPLETIONS, MODELS = "/v1/chat/completions", "/v1/completions", "/v1/models"
METHODS = {CHAT: "POST", COMPLETIONS: "POST", MODELS: "GET"}

# The JSON text of a response, or a stream's events.
ApiReply = bytes | AsyncGenerator[bytes, None]


class Api:
    def __init__(
        self,
        engine: Engine,
        serving: Serving,
        transport: Transport,
        preparing: Preparing = nullcontext,
    ) -> None:
        """Raises StartupError for a parser that Prong lacks."""
        self._engine = engine
        self.transport = transport
        self._preparing = preparing
        self._format = detect_format(
            engine.tokenizer, serving.tool_parser, serving.reasoning_parser
        )
        self._name = serving.model_names[0] if serving.model_names else "prong"
        self._known_names = {name.casefold() for name in serving.model_names}
        self._created = int(time.time())

    async def reply(self, call: ApiCall) -> ApiReply:
        """Raises RequestError, as a stream may too."""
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
        fields: CallFields
        with self._preparing():
            if route == CHAT:
                fields, native = await parsed(ChatFields.split, call.body)
                self._check_model(fields.model)
                translation = await translate_chat(self._engine, self._format, fields, native)
            else:
                fields, native = await parsed(CompletionFields.split, call.body)
                self._check_model(fields.model)
                translation = await translate_completion(self._engine, fields, native)
        replier = Replier(self._engine, translation, self._name, self.transport)
        return replier.events(fields.stream_options) if fields.stream else await replier.whole()

    def _check_model(self, name: str | None) -> None:
        # RunPod's console lower-cases some model names.
        if name and self._known_names and name.casefold() not in self._known_names:
            problem = f"is not served here; this endpoint serves {self._name}"
            raise StatusError(404, "model", problem, "model_not_found")

    def _card(self) -> dict[str, Any]:
        return {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "prong",
            "max_model_len": self._engine.max_model_len,
        }


def find_route(path: str) -> tuple[str | None, str | None]:
    """The route, if it is served, and the model that a path under `/v1/models/` names."""
    path = path.partition("?")[0].removeprefix("/openai").rstrip("/")
    if path.startswith(MODELS + "/"):
        return MODELS, path.removeprefix(MODELS + "/")
    return path if path in METHODS else None, None
