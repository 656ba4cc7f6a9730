"""An OpenAI call's reply as the yields of a RunPod job."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import orjson

from prong.jobs.api_call import ApiCall
from prong.openai.api import Api
from prong.openai.errors import error_reply


async def queued_chunks(api: Api, call: ApiCall) -> AsyncGenerator[Any, None]:
    """Yields a call's whole response, or its events as text. Raises RequestError."""
    reply = await api.reply(call)
    if isinstance(reply, bytes):
        # The queue would only write it again.
        yield orjson.Fragment(reply) if api.transport.limited else orjson.loads(reply)
        return
    async with aclosing(reply) as stream:
        async for events in stream:
            yield events.decode()


def queued_failure(call: ApiCall, error: Exception) -> list[Any]:
    """The yields that fail a call. The job's error is the JSON text of OpenAI's error body."""
    failure = error_reply(error)
    # A client that is reading a stream sees only its events.
    is_stream = isinstance(call.body, dict) and call.body.get("stream") in (True, "true")
    return [*([failure.event.decode()] if is_stream else []), {"error": failure.body.decode()}]
