"""An OpenAI call's reply as the yields of a RunPod job."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from prong import payload
from prong.openai.api import Api
from prong.openai.errors import error_reply
from prong.routed import RoutedCall


async def queued_chunks(api: Api, call: RoutedCall) -> AsyncGenerator[Any, None]:
    """A failure fails the job, with the JSON text of OpenAI's error body as its error."""
    budget = payload.ResultBudget(limited=api.link.limited)
    try:
        reply = await api.reply(call)
        if isinstance(reply, dict):
            budget.spend(payload.posted_bytes(reply))
            yield reply
            return
        async with aclosing(reply) as stream:
            async for events in stream:
                text = events.decode()
                budget.spend(payload.posted_bytes(text))
                yield text
    except Exception as error:
        failure = error_reply(error)
        # A client that is reading a stream sees only its events.
        if isinstance(call.body, dict) and call.body.get("stream") in (True, "true"):
            yield failure.event.decode()
        yield {"error": failure.body.decode()}
