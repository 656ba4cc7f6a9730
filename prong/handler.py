"""The RunPod handler: a job in, its chunks or one error out."""

from __future__ import annotations

import logging
import traceback
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from prong import payload
from prong.choices import Choice, ChoiceWriter
from prong.engine.errors import RequestError
from prong.job import Job, parse_job
from prong.submission import prepare_async, submitted_async

if TYPE_CHECKING:
    from prong.engine.engine import Engine

Handler = Callable[[Any], AsyncGenerator[Any, None]]

logger = logging.getLogger(__name__)


def make_handler(engine: Engine, *, through_queue: bool = False) -> Handler:
    """The handler never raises: the SDK would send the caller a traceback.

    `through_queue` holds each job to the size of result that RunPod's queue carries.
    """

    async def handler(envelope: Any) -> AsyncGenerator[Any, None]:
        budget = payload.ResultBudget(limited=through_queue)
        try:
            async with aclosing(_native_chunks(engine, read_job(envelope), budget)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except Exception as error:
            yield {"error": error_line(error)}

    return handler


def read_job(envelope: Any) -> Job:
    """The job in what the queue hands over. Needs no model. Raises RequestError."""
    return parse_job(envelope.get("input") if isinstance(envelope, dict) else None)


def error_line(error: Exception) -> str:
    """What a caller is told of an error. One that is not the job's own goes to the log."""
    if isinstance(error, RequestError):
        return " ".join(str(error).split()).encode(errors="replace").decode()
    # Its message is left out, since it may quote the prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A job failed with %s:\n%s", type(error).__name__, frames)
    return f"worker: an internal error ({type(error).__name__}); the worker's log says where"


async def _native_chunks(
    engine: Engine, job: Job, budget: payload.ResultBudget
) -> AsyncGenerator[list[Choice], None]:
    request = await prepare_async(engine, job)
    budget.require(payload.certain_bytes(job, len(request.prompt), request.max_tokens))
    writer = ChoiceWriter(engine, job, request)
    async with submitted_async(engine, request, job.stream) as reply:
        async for deltas in reply:
            # Checked before it is written too: an answer far past the limit takes gigabytes.
            budget.require(payload.least_bytes(job, deltas))
            if choices := await writer.write_async(deltas):
                for chunk, size in payload.chunks(choices, split=job.stream):
                    budget.spend(size)
                    yield chunk
