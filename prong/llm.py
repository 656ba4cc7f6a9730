"""Prong as a library: the handler's jobs and choices, with no RunPod around them."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ValidationError

from prong.chat_formats import ChatFormat, detect_format
from prong.config.settings import checked_config
from prong.engine.errors import RequestError
from prong.engine.search.prepared_request import PreparedRequest
from prong.jobs.job import Chat, Job, parse_job
from prong.jobs.messages import split_images
from prong.openai.tool_use import TOOL_FIELDS, ToolUse, prepare_tool_use
from prong.service.blocking import wait_for
from prong.service.choices import Choice, ChoiceWriter
from prong.service.prepare_job import prepare, prepare_async
from prong.service.run_job import run_job
from prong.service.startup import load_engine
from prong.service.transport import Transport
from prong.serving import ModelNames

_Prompt = str | Sequence[int] | None
_Prompts = Sequence[str | Sequence[int]]
# Of one list, so many are with the engine at once: enough to fill any batch.
_AT_ONCE, _AT_ONCE_WITH_IMAGES = 2048, 64


class _Prepared(NamedTuple):
    """A job that is ready to run."""

    job: Job
    requests: list[PreparedRequest]
    tool_use: ToolUse | None = None


class LLM:
    """A loaded model. Calls from any threads and tasks are batched together.

    `engine_options` are the fields of `EngineConfig`. Each method takes a job's fields as
    keywords, and raises RequestError where the handler would yield an error.
    """

    def __init__(self, model: str, **engine_options: Any) -> None:
        self.engine = load_engine(checked_config(str(model), **engine_options))
        self._names = ModelNames(self.engine.config, [str(model)])

    def generate(self, prompt: _Prompt | _Prompts = None, **fields: Any) -> list[Any]:
        """The finished choices, in index order. For a list of prompts or chats, such a list each.

        With `tools`, a choice has a `message`. With a pydantic class as `response_format`, it has
        an instance as `parsed`.
        """
        return wait_for(self.generate_async(prompt, **fields))

    def stream(self, prompt: _Prompt = None, **fields: Any) -> Generator[list[Choice], None, None]:
        """Lists of what is new in each choice. Closing the generator ends the job."""
        return self._chunks(self._job(fields | {"prompt": prompt}, stream=True))

    async def generate_async(self, prompt: _Prompt | _Prompts = None, **fields: Any) -> list[Any]:
        fields["prompt"] = prompt
        wanted = _class_of(fields)
        if wanted:
            fields["response_format"] = _response_format(wanted)
        listed = _listed_field(fields)
        if listed is None:
            job = self._unstreamed_job(fields)
            return await self._choices(await self._prepare(job, fields), wanted)
        # All are checked before any runs, so that a bad one costs no work. But images are read
        # only as their turn comes, since all their features could not be held at once.
        jobs: list[Job | _Prepared] = []
        for place, each in enumerate(fields[listed]):
            with _blamed_on_item(listed, place):
                job = self._unstreamed_job(fields | {listed: each})
                jobs.append(job if self._has_images(job) else await self._prepare(job, fields))
        results: list[Any] = [None] * len(jobs)
        pending, turn = enumerate(jobs), asyncio.Semaphore(_AT_ONCE_WITH_IMAGES)

        async def answer(each: Job | _Prepared) -> list[Choice]:
            if isinstance(each, _Prepared):
                return await self._choices(each, wanted)
            async with turn:
                return await self._choices(await self._prepare(each, fields), wanted)

        async def work() -> None:
            for place, each in pending:
                with _blamed_on_item(listed, place):
                    results[place] = await answer(each)

        workers = [asyncio.create_task(work()) for _ in jobs[:_AT_ONCE]]
        try:
            await asyncio.gather(*workers)
        finally:
            # An error keeps this frame, and a cancelled task would keep its images' features.
            while workers:
                workers.pop().cancel()
        return results

    def stream_async(
        self, prompt: _Prompt = None, **fields: Any
    ) -> AsyncGenerator[list[Choice], None]:
        job = self._job(fields | {"prompt": prompt}, stream=True)

        async def chunks() -> AsyncGenerator[list[Choice], None]:
            requests = await prepare_async(self.engine, job)
            async with aclosing(self._chunks_async(job, requests)) as source:
                async for chunk in source:
                    yield chunk

        return chunks()

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return detect_format(self.engine.tokenizer)

    def _job(self, fields: dict[str, Any], *, stream: bool) -> Job:
        return _parse(fields, stream).with_adapter(self._names.adapter)

    def _unstreamed_job(self, fields: dict[str, Any]) -> Job:
        own = {name: fields[name] for name in fields if name not in TOOL_FIELDS}
        return self._job(own, stream=False)

    def _has_images(self, job: Job) -> bool:
        if self.engine.vision is None:
            return False
        [source] = job.prompts
        return isinstance(source, Chat) and bool(split_images(source.messages)[1])

    async def _prepare(self, job: Job, fields: dict[str, Any]) -> _Prepared:
        """`fields` may have tools for the job."""
        use = {name: fields[name] for name in TOOL_FIELDS if fields.get(name) is not None}
        if not use:
            return _Prepared(job, await prepare_async(self.engine, job))
        # Finding it renders chats.
        chat_format = await asyncio.to_thread(lambda: self._chat_format)
        tool_use = await prepare_tool_use(self.engine, chat_format, job, use)
        return _Prepared(tool_use.turn.job, tool_use.turn.requests, tool_use)

    async def _choices(self, prepared: _Prepared, wanted: type[BaseModel] | None) -> list[Choice]:
        job, requests, tool_use = prepared
        [choices] = [chunk async for chunk in self._chunks_async(job, requests)]
        for choice in choices:
            if tool_use:
                tool_use.add_message(choice)
            if wanted:
                choice["parsed"] = _parsed(choice, wanted)
        return choices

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

    async def _chunks_async(
        self, job: Job, requests: list[PreparedRequest]
    ) -> AsyncGenerator[list[Choice], None]:
        writer = ChoiceWriter(self.engine, job, requests)
        async with aclosing(run_job(self.engine, job, requests, Transport())) as outputs:
            async for deltas in outputs:
                if choices := await writer.write_async(deltas):
                    yield choices


def _parse(fields: dict[str, Any], stream: bool) -> Job:
    if "stream" in fields:
        raise RequestError("stream", "is chosen by the method: call generate or stream")
    if fields.get("tools") is not None:
        raise RequestError("tools", "cannot be streamed here: call generate")
    if wanted := _class_of(fields):
        fields = fields | {"response_format": _response_format(wanted)}
    return parse_job(fields | {"stream": stream})


def _listed_field(fields: dict[str, Any]) -> str | None:
    """The field that holds several prompts or several chats, if one does."""
    prompt, messages = fields["prompt"], fields.get("messages")
    sequences = list | tuple
    if isinstance(prompt, sequences) and all(isinstance(one, str | sequences) for one in prompt):
        return "prompt"
    if isinstance(messages, sequences) and messages and isinstance(messages[0], sequences):
        return "messages"
    return None


@contextmanager
def _blamed_on_item(listed: str, place: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if error.field.startswith(listed):
            error.field = error.field.replace(listed, f"{listed}[{place}]", 1)
            error.args = (f"{error.field}: {error.problem}",)
        raise


def _class_of(fields: dict[str, Any]) -> type[BaseModel] | None:
    given = fields.get("response_format")
    return given if isinstance(given, type) and issubclass(given, BaseModel) else None


def _response_format(wanted: type[BaseModel]) -> dict[str, Any]:
    schema = wanted.model_json_schema()
    # A model would spend its tokens on keys that the class then drops.
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _parsed(choice: Choice, wanted: type[BaseModel]) -> BaseModel | None:
    """None for an answer that is cut short or a call, or that the class's validators refuse."""
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    try:
        return wanted.model_validate_json(text or "")
    except ValidationError:
        return None
