"""Prong as a library: the handler's jobs and choices, with no RunPod around them."""

from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing
from typing import Any, Self

from prong.config.settings import checked_config
from prong.engine.errors import RequestError
from prong.jobs.job import Job, parse_job
from prong.service.choices import Choice, ChoiceWriter
from prong.service.prepare_job import prepare, prepare_async
from prong.service.run_job import run_job
from prong.service.startup import load_engine
from prong.service.transport import Transport

_Prompt = str | Sequence[int] | None


class LLM:
    """A loaded model. Calls from any threads and tasks are batched together.

    `engine_options` are the fields of `EngineConfig`. Each method takes a job's fields as
    keywords, and raises RequestError where the handler would yield an error.
    """

    def __init__(self, model: str, **engine_options: Any) -> None:
        self.engine = load_engine(checked_config(str(model), **engine_options))

    def generate(self, prompt: _Prompt = None, **fields: Any) -> list[Choice]:
        """The finished choices, in index order."""
        [choices] = self._chunks(_job(prompt, fields, stream=False))
        return choices

    def stream(self, prompt: _Prompt = None, **fields: Any) -> Generator[list[Choice], None, None]:
        """Lists of what is new in each choice. Closing the generator ends the job."""
        return self._chunks(_job(prompt, fields, stream=True))

    async def generate_async(self, prompt: _Prompt = None, **fields: Any) -> list[Choice]:
        chunks = self._chunks_async(_job(prompt, fields, stream=False))
        [choices] = [chunk async for chunk in chunks]
        return choices

    def stream_async(
        self, prompt: _Prompt = None, **fields: Any
    ) -> AsyncGenerator[list[Choice], None]:
        return self._chunks_async(_job(prompt, fields, stream=True))

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chunks(self, job: Job) -> Generator[list[Choice], None, None]:
        requests = prepare(self.engine, job)
        writer = ChoiceWriter(self.engine, job, requests)
        check, outputs = requests[0].check, self.engine.submit(requests, job.stream)
        try:
            for deltas in outputs:
                if check:
                    for answer in check.finished(deltas):
                        check.verify(answer)
                if choices := writer.write(deltas):
                    yield choices
        finally:
            outputs.abort()

    async def _chunks_async(self, job: Job) -> AsyncGenerator[list[Choice], None]:
        requests = await prepare_async(self.engine, job)
        writer = ChoiceWriter(self.engine, job, requests)
        async with aclosing(run_job(self.engine, job, requests, Transport())) as outputs:
            async for deltas in outputs:
                if choices := await writer.write_async(deltas):
                    yield choices


def _job(prompt: _Prompt, fields: dict[str, Any], *, stream: bool) -> Job:
    if "stream" in fields:
        raise RequestError("stream", "is chosen by the method: call generate or stream")
    return parse_job(fields | {"prompt": prompt, "stream": stream})
