"""A translated call's reply: one object, or server-sent events."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import orjson

from prong import payload
from prong.answers import answer
from prong.choices import Choice
from prong.link import Link
from prong.openai.fields import StreamOptions
from prong.openai.translation import Translation

if TYPE_CHECKING:
    from prong.engine.engine import Engine

# An event can be several times its native entry: it lists each token's bytes, repeats reasoning
# under two names, and is escaped again by the queue.
_ENTRY_ROOM = payload.CHUNK_ROOM // 8
_DONE = b"data: [DONE]\n\n"


class Replier:
    def __init__(self, engine: Engine, call: Translation, model: str, link: Link) -> None:
        self._call = call
        self._limited = link.limited
        self._news = answer(engine, call.job, call.requests, link, call.LEAST_SHARE)
        self._head = {
            "id": f"{call.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": call.CHUNK_OBJECT if call.job.stream else call.OBJECT,
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = sum(len(request.prompt) for request in call.requests)
        self._output_tokens: dict[int, int] = {}

    async def whole(self) -> dict[str, Any]:
        async with aclosing(self._news) as news:
            choices = [choice async for each in news for choice in each]
        if self._call.job.params.logprobs is None:
            return self._object(choices)
        # Rewording many logprobs would hold up the other jobs' streams.
        return await asyncio.to_thread(self._object, choices)

    async def events(self, options: StreamOptions) -> AsyncGenerator[bytes, None]:
        """Whole events, one choice in each, since most clients read only `choices[0]`."""
        call, output_tokens = self._call, self._output_tokens
        # Written once: a busy GPU makes tens of thousands of events a second.
        start = b"data: " + orjson.dumps(self._head)[:-1] + b',"choices":['
        end = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"
        running_usage = options.include_usage and options.continuous_usage_stats
        unfinished = len(call.requests) * call.job.params.n

        def write(choices: list[Choice]) -> bytes:
            nonlocal unfinished
            parts: list[bytes] = []
            for choice in choices:
                index = choice["index"]
                opening = None if index in output_tokens else call.opening(index)
                output_tokens[index] = choice["usage"]["output"]
                unfinished -= choice["finish_reason"] is not None
                tail = self._end_with_usage() if running_usage else end
                for entry in (opening, call.streamed(choice)):
                    if entry:
                        parts += (start, orjson.dumps(entry), tail)
            return b"".join(parts)

        last = b""
        async with aclosing(self._news) as news:
            async for choices in news:
                call.complete(choices)
                for piece in self._cut(choices) if self._limited else (choices,):
                    events = write(piece)
                    if not unfinished:
                        # They leave with [DONE], which saves the queue a post.
                        last = events
                    elif events:
                        yield events
        yield last + (start + self._end_with_usage() if options.include_usage else b"") + _DONE

    def _object(self, choices: list[Choice]) -> dict[str, Any]:
        self._call.complete(choices)
        self._output_tokens = {choice["index"]: choice["usage"]["output"] for choice in choices}
        return self._head | {"choices": [*map(self._call.whole, choices)], "usage": self._usage()}

    def _cut(self, choices: list[Choice]) -> list[list[Choice]]:
        return [piece for piece, _ in payload.chunks(choices, _ENTRY_ROOM)]

    def _end_with_usage(self) -> bytes:
        return b'],"usage":' + orjson.dumps(self._usage()) + b"}\n\n"

    def _usage(self) -> dict[str, int]:
        output = sum(self._output_tokens.values())
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": output,
            "total_tokens": self._prompt_tokens + output,
        }
