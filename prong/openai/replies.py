"""A translated call's reply: one object, or server-sent events."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING

import orjson

from prong.engine.request import ChoiceDelta
from prong.openai.fields import StreamOptions
from prong.openai.translation import Translation
from prong.service import payload
from prong.service.choices import QUICK_BYTES, Choice, ChoiceWriter
from prong.service.run_job import run_job
from prong.service.transport import Transport

if TYPE_CHECKING:
    from prong.engine.engine import Engine

# An event can be many times its delta's size: it lists each token's bytes, repeats reasoning under
# two names, and escapes its text. The queue then escapes whole events, which can double them.
_PIECE_ROOM = payload.CHUNK_ROOM // 32
_EVENTS_ROOM = payload.CHUNK_ROOM // 2
_DONE = b"data: [DONE]\n\n"


class Replier:
    """Runs a call, and writes its reply as JSON text."""

    def __init__(self, engine: Engine, call: Translation, model: str, transport: Transport) -> None:
        self._call = call
        self._limited = transport.limited
        self._writer = ChoiceWriter(engine, call.job, call.requests)
        self._outputs = run_job(engine, call.job, call.requests, transport, call.wording)
        self._head = {
            "id": f"{call.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": call.CHUNK_OBJECT if call.job.stream else call.OBJECT,
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = sum(len(request.prompt) for request in call.requests)
        self._output_tokens: dict[int, int] = {}

    async def whole(self) -> bytes:
        async with aclosing(self._outputs) as outputs:
            deltas = [delta async for each in outputs for delta in each]
        if sum(delta.size for delta in deltas) + self._call.wording.added_chars <= QUICK_BYTES:
            return self._object(deltas)
        return await asyncio.to_thread(self._object, deltas)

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

        events = b""
        async with aclosing(self._outputs) as outputs:
            async for deltas in outputs:
                for at, piece in enumerate(payload.pieces(map(call.complete, deltas), _PIECE_ROOM)):
                    if at:
                        await asyncio.sleep(0)
                    more = write(self._writer.outlines(piece))
                    if events and len(events) + len(more) > _EVENTS_ROOM:
                        yield events
                        events = b""
                    events += more
                # The last leave with [DONE], which saves the queue a post.
                if events and unfinished:
                    yield events
                    events = b""
        yield events + (start + self._end_with_usage() if options.include_usage else b"") + _DONE

    def _object(self, deltas: list[ChoiceDelta]) -> bytes:
        """Choice by choice, since as objects they would take several times the memory."""
        self._output_tokens = {delta.index: delta.output_tokens for delta in deltas}
        parts: list[bytes] = []
        size = 0
        for delta in map(self._call.complete, deltas):
            [choice] = self._writer.outlines([delta])
            parts += (b",", orjson.dumps(self._call.whole(choice)))
            size += len(parts[-1])
            if self._limited:
                payload.check_result(size)
        start = orjson.dumps(self._head)[:-1] + b',"choices":['
        return b"".join([start, *parts[1:], b'],"usage":', orjson.dumps(self._usage()), b"}"])

    def _end_with_usage(self) -> bytes:
        return b'],"usage":' + orjson.dumps(self._usage()) + b"}\n\n"

    def _usage(self) -> dict[str, int]:
        output = sum(self._output_tokens.values())
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": output,
            "total_tokens": self._prompt_tokens + output,
        }
