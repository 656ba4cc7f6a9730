"""An API call's reply as the yields of a RunPod job."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

import orjson

from prong.jobs.api_call import ApiCall
from prong.openai.api import Api, route_error
from prong.service.payload import CHUNK_ROOM

# The queue escapes events again, which can double them. A character has at most four bytes.
_SURELY_FITS = (CHUNK_ROOM - len('"",')) // 2
_CUT_CHARS = _SURELY_FITS // 2


async def queued_chunks(api: Api, call: ApiCall) -> AsyncGenerator[Any, None]:
    """Yields a call's whole response, or its events as text. Raises RequestError."""
    reply = await api.reply(call)
    if isinstance(reply, bytes):
        # The queue would only write it again.
        yield orjson.Fragment(reply) if api.transport.limited else orjson.loads(reply)
        return
    async with aclosing(reply) as stream:
        async for events in stream:
            text = events.decode()
            for part in [text] if len(events) <= _SURELY_FITS else _cut(text):
                yield part


def _cut(text: str) -> Iterator[str]:
    """Parts that fit a chunk. One ends inside an event only if that alone is too long."""
    start = 0
    while start < len(text):
        end = start + _CUT_CHARS
        if (gap := text.rfind("\n\n", start, end)) >= 0:
            end = gap + len("\n\n")
        yield text[start:end]
        start = end


def queued_failure(call: ApiCall, error: Exception, events_sent: int) -> list[Any]:
    """The yields that fail a call. The job's error is the JSON text of its API's error body."""
    failure = route_error(call.route, error)
    # A client that is reading a stream sees only its events.
    is_stream = isinstance(call.body, dict) and call.body.get("stream") in (True, "true")
    return [
        *([failure.event(events_sent).decode()] if is_stream else []),
        {"error": failure.body.decode()},
    ]
