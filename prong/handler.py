"""The RunPod handler: a job in, its chunks or one error out."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from prong.engine.errors import RequestError, error_line
from prong.engine.request import ChoiceDelta
from prong.jobs.api_call import ApiCall, parse_api_call, without_route
from prong.jobs.job import Job, parse_job, parse_lenient_job
from prong.jobs.shorthand import shorthand_call
from prong.jobs.unknown_fields import shown_name
from prong.service import payload
from prong.service.choices import Choice, ChoiceWriter
from prong.service.job_log import JobLog
from prong.service.off_loop import parsed
from prong.service.prepare_job import prepare_async
from prong.service.run_job import run_job
from prong.service.tally import Tally
from prong.service.transport import Transport
from prong.service.vllm_output import VllmWrapper
from prong.serving import ModelNames, OutputFormat, Serving

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.search.prepared_request import PreparedRequest
    from prong.openai.api import Api

Handler = Callable[[Any], AsyncGenerator[Any, None]]


def make_handler(
    engine: Engine,
    serving: Serving | None = None,
    *,
    through_queue: bool = False,
    preparing: Tally | None = None,
) -> Handler:
    """Makes the handler. That never raises, since the SDK would send the caller a traceback.

    `through_queue` holds each job to the sizes that RunPod's queue carries, and yields its chunks
    as JSON text. `preparing` counts the jobs that have yet to reach the engine. Raises StartupError
    for a parser that Prong lacks.
    """
    serving, preparing = serving or Serving(), preparing or Tally()
    transport = Transport.queue() if through_queue else Transport()
    making_api = asyncio.Lock()
    config, is_native = engine.config, serving.output_format == "native"
    names = ModelNames(config, serving.model_names or (config.model,))

    def read(envelope: Any) -> Job | ApiCall:
        job = read_job(envelope, serving.output_format)
        # worker-vllm never read a job's `model`, so its clients send any name.
        reads_model = is_native or bool(config.lora_modules)
        if isinstance(job, Job):
            return job.with_adapter(names.adapter if reads_model else lambda _: None)
        if reads_model and parse_api_call(_input(envelope)) is None:
            model = job.body.get("model") or _input(envelope).get("model")
            return replace(job, body=job.body | {"model": model})
        return job

    @cache
    def openai_api() -> Api:
        # Imported on first use, so that the worker's start does not wait for it.
        from prong.openai.api import Api

        return Api(engine, serving, transport, preparing)

    async def openai_api_async() -> Api:
        # Making it renders chats, to find the model's format.
        if not openai_api.cache_info().currsize:
            with preparing:
                async with making_api:
                    await asyncio.to_thread(openai_api)
        return openai_api()

    if serving.tool_parser or serving.reasoning_parser:
        openai_api()

    async def handler(envelope: Any) -> AsyncGenerator[Any, None]:
        # The queue's log also covers the job's delivery.
        log = JobLog.unstarted() if through_queue else JobLog(_id(envelope))
        events_sent = 0
        with log.unless_open():
            try:
                with preparing:
                    job = await parsed(read, envelope)
                    requests = await prepare_async(engine, job) if isinstance(job, Job) else []
                if isinstance(job, ApiCall):
                    from prong.openai.queued import queued_chunks

                    source = queued_chunks(await openai_api_async(), job)
                else:
                    source = _native_chunks(engine, job, requests, serving, transport)
                async with aclosing(source) as chunks:
                    async for chunk in chunks:
                        events_sent += chunk.count("\n\n") if isinstance(chunk, str) else 0
                        if transport.limited:
                            streams = job.stream if isinstance(job, Job) else isinstance(chunk, str)
                            chunk = payload.postable(chunk, streams)
                        yield chunk
            except Exception as error:
                log.fail(error)
                for chunk in failure_chunks(envelope, error, serving.output_format, events_sent):
                    yield chunk

    return handler


def read_job(envelope: Any, output_format: OutputFormat = "native") -> Job | ApiCall:
    """The job in what the queue hands over. Needs no model. Raises RequestError."""
    parse = parse_job if output_format == "native" else parse_lenient_job
    return _api_call(envelope, output_format) or parse(without_route(_input(envelope)))


def failure_chunks(
    envelope: Any, error: Exception, output_format: OutputFormat, events_sent: int = 0
) -> list[Any]:
    """The yields that fail a job, in the form that its caller reads. The last is the error."""
    call = None
    with suppress(RequestError):
        call = _api_call(envelope, output_format)
    if call is None:
        return [{"error": error_line(error)}]
    from prong.openai.queued import queued_failure

    return queued_failure(call, error, events_sent)


def is_failure(chunk: Any) -> bool:
    return isinstance(chunk, dict) and "error" in chunk


def _api_call(envelope: Any, output_format: OutputFormat) -> ApiCall | None:
    call = parse_api_call(_input(envelope))
    if call is None and output_format == "openai":
        return shorthand_call(_input(envelope))
    return call


def _id(envelope: Any) -> str | None:
    return shown_name(envelope["id"]) if isinstance(envelope, dict) and "id" in envelope else None


def _input(envelope: Any) -> Any:
    return envelope.get("input") if isinstance(envelope, dict) else None


async def _native_chunks(
    engine: Engine,
    job: Job,
    requests: list[PreparedRequest],
    serving: Serving,
    transport: Transport,
) -> AsyncGenerator[Any, None]:
    wrapper = VllmWrapper(job.params.n) if serving.output_format == "worker-vllm" else None
    room = wrapper.room if wrapper else payload.CHUNK_ROOM
    writer = ChoiceWriter(engine, job, requests)
    async with aclosing(run_job(engine, job, requests, transport)) as outputs:
        async for deltas in outputs:
            chunks = (
                _chunks(writer, deltas, room) if job.stream else [await writer.write_async(deltas)]
            )
            for chunk in chunks:
                yield wrapper.wrap(chunk) if wrapper else chunk


def _chunks(
    writer: ChoiceWriter, deltas: list[ChoiceDelta], room: int, share: int = 2
) -> Iterator[list[Choice]]:
    """Chunks that fit `room`. A delta's `size` is only a guess, so each is measured."""
    if payload.surely_fit(deltas, room):
        if chunk := writer.write(deltas):
            yield chunk
        return
    for piece in payload.pieces(deltas, room // share):
        chunk = writer.write(piece)
        if share < room and payload.posted_bytes(chunk) > room:
            yield from _chunks(writer, piece, room, 2 * share)
        elif chunk:
            yield chunk
