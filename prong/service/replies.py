"""Runs an API's call and writes its reply, as one JSON text or as events. It knows no API."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from itertools import islice
from typing import TYPE_CHECKING, Any

import orjson

from prong.engine.request import ChoiceDelta
from prong.jobs.job import Job
from prong.service import payload
from prong.service.answer_limits import Wording
from prong.service.choices import QUICK_BYTES, Choice, ChoiceWriter
from prong.service.run_job import run_job
from prong.service.transport import Transport

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.search.prepared_request import PreparedRequest

# The JSON text of a response, or a stream's events.
ApiReply = bytes | AsyncGenerator[bytes, None]

# An event can be many times its delta's size: it lists each token's bytes, repeats reasoning under
# two names, and escapes its text. The queue then escapes whole events, which can double them.
_PIECE_ROOM = payload.CHUNK_ROOM // 32
_EVENTS_ROOM = payload.CHUNK_ROOM // 2
_ITEMS_AT_ONCE = 128


class Translation(ABC):
    """A call as a native job, and the wording of its choices, whose logprobs are still packed."""

    job: Job
    requests: list[PreparedRequest]
    wording = Wording()

    def complete(self, delta: ChoiceDelta) -> ChoiceDelta:
        """May add to a delta, before a stream cuts it to size."""
        return delta

    @abstractmethod
    def body(self, choices: Iterable[Choice]) -> bytes:
        """The whole reply."""

    @abstractmethod
    def events(self, choices: list[Choice]) -> bytes:
        """A stream's next events, if there are any."""

    @abstractmethod
    def last_events(self) -> bytes:
        """What follows the last choice."""


async def reply(engine: Engine, call: Translation, transport: Transport) -> ApiReply:
    """A call's JSON text, or its events. Raises RequestError, as the stream may too."""
    writer = ChoiceWriter(engine, call.job, call.requests)
    outputs = run_job(engine, call.job, call.requests, transport, call.wording)
    if call.job.stream:
        return _events(call, writer, outputs)
    async with aclosing(outputs):
        deltas = [delta async for each in outputs for delta in each]
    choices = (choice for delta in deltas for choice in writer.outlines([call.complete(delta)]))
    if sum(delta.size for delta in deltas) + call.wording.added_chars <= QUICK_BYTES:
        return call.body(choices)
    return await asyncio.to_thread(call.body, choices)


async def _events(
    call: Translation, writer: ChoiceWriter, outputs: AsyncGenerator[list[ChoiceDelta], None]
) -> AsyncGenerator[bytes, None]:
    events, unfinished = b"", len(call.requests) * call.job.params.n
    async with aclosing(outputs):
        async for deltas in outputs:
            for at, piece in enumerate(payload.pieces(map(call.complete, deltas), _PIECE_ROOM)):
                if at:
                    await asyncio.sleep(0)
                more = call.events(writer.outlines(piece))
                if events and len(events) + len(more) > _EVENTS_ROOM:
                    yield events
                    events = b""
                events += more
            unfinished -= sum(delta.finish_reason is not None for delta in deltas)
            # The last choice's leave with the stream's end, which saves the queue a post.
            if events and unfinished:
                yield events
                events = b""
    yield events + call.last_events()


def json_list(items: Iterable[Any]) -> orjson.Fragment:
    """A list as JSON text. Only a few of its items are ever objects at once."""
    rest = iter(items)
    parts: list[bytes] = []
    while some := list(islice(rest, _ITEMS_AT_ONCE)):
        parts += (b",", orjson.dumps(some)[1:-1])
    return orjson.Fragment(b"".join([b"[", *parts[1:], b"]"]))
