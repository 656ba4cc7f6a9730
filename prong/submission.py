"""A job's way into the engine: tokenise it, prepare it, submit it, and never leave it running."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from prong import limits
from prong.engine.errors import ContextTooLongError, RequestError
from prong.job import Chat, Job

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.reply import Reply
    from prong.engine.request import ChoiceDelta
    from prong.engine.search.request import Request

# Below these, preparing a job takes about a millisecond, which a thread would only add to.
_QUICK_CHARS = 2048
_QUICK_IDS = 8192
# Apart from each other and from asyncio's own threads, which write replies: a chat may wait seconds
# for its template, and a job for its grammar.
_RENDERING = ThreadPoolExecutor(32, "prong-chat")
_PREPARING = ThreadPoolExecutor(16, "prong-prepare")

_Result = TypeVar("_Result")


def prepare(engine: Engine, job: Job) -> Request:
    """Can block. Raises RequestError."""
    return engine.prepare(prompt_ids(engine, job), job.params)


async def prepare_async(engine: Engine, job: Job) -> Request:
    if isinstance(job.prompt, Chat):
        job = replace(job, prompt=await chat_ids(engine, job))
    if _is_quick(job):
        return prepare(engine, job)
    return await off_loop(prepare, engine, job)


async def chat_ids(engine: Engine, job: Job) -> list[int]:
    return await asyncio.get_running_loop().run_in_executor(_RENDERING, prompt_ids, engine, job)


async def off_loop(work: Callable[..., _Result], *args: Any) -> _Result:
    """For the slow parts of preparing a job."""
    return await asyncio.get_running_loop().run_in_executor(_PREPARING, work, *args)


@contextmanager
def submitted(engine: Engine, request: Request, stream: bool) -> Iterator[Reply]:
    reply = engine.submit(request, stream)
    try:
        yield reply
    finally:
        reply.abort()


def verified(request: Request, reply: Reply) -> Iterator[list[ChoiceDelta]]:
    """The reply's deltas, with a choice's last held back until its answer has passed."""
    if (check := request.check) is None:
        yield from reply
        return
    collector = check.start()
    for deltas in reply:
        for answer in collector.finished(deltas):
            check.verify(answer)
        yield deltas


@asynccontextmanager
async def submitted_async(engine: Engine, request: Request, stream: bool) -> AsyncIterator[Reply]:
    """Also aborts when the current task is cancelled or fails.

    A generator whose consumer is cancelled between two chunks is closed only by the garbage
    collector, and until then its job would go on generating.
    """
    task = asyncio.current_task()
    assert task is not None
    with submitted(engine, request, stream) as reply:

        def abort_if_interrupted(ended: asyncio.Task[Any]) -> None:
            # A task that ends well may have handed the generator on to another.
            if ended.cancelled() or ended.exception():
                reply.abort()

        task.add_done_callback(abort_if_interrupted)
        try:
            yield reply
        finally:
            task.remove_done_callback(abort_if_interrupted)


def prompt_ids(engine: Engine, job: Job) -> list[int]:
    prompt, tokenizer = job.prompt, engine.tokenizer
    if isinstance(prompt, list):
        return prompt
    if isinstance(prompt, str):
        if _too_long(engine, job, len(prompt)):
            raise _refusal(engine, job, "prompt", len(prompt))
        return tokenizer.encode(prompt)
    # A template may leave parts of a chat out, or repeat them, so only its rendering tells.
    text = tokenizer.render_chat(prompt.messages, **prompt.template_kwargs)
    if _too_long(engine, job, len(text)):
        raise _refusal(engine, job, "messages", len(text))
    return tokenizer.encode_plain(text, "messages")


def _too_long(engine: Engine, job: Job, chars: int) -> bool:
    # The first test spares most jobs the second, whose first use reads the whole vocabulary.
    return chars > engine.max_model_len and chars > _max_chars(engine, job)


def _max_chars(engine: Engine, job: Job) -> int:
    could_fit = engine.tokenizer.max_token_chars * engine.max_model_len
    if job.params.truncate_prompt_tokens is None:
        return could_fit
    return max(could_fit, limits.MAX_TRUNCATED_PROMPT_CHARS)


def _refusal(engine: Engine, job: Job, field: str, chars: int) -> RequestError:
    if job.params.truncate_prompt_tokens is None:
        return ContextTooLongError(
            field,
            f"{chars} characters cannot fit the context of {engine.max_model_len} tokens; "
            "shorten it, or set truncate_prompt_tokens",
        )
    most = _max_chars(engine, job)
    return RequestError(field, f"has {chars} characters, and at most {most} can be truncated")


def _is_quick(job: Job) -> bool:
    params = job.params
    if params.structure or params.bad_words or params.force_words or params.logits_processors:
        return False
    if len(params.allowed_token_ids or ()) + len(params.stop_token_ids) > _QUICK_IDS:
        return False
    if sum(map(len, params.stop)) > _QUICK_CHARS:
        return False
    if isinstance(job.prompt, list):
        return len(job.prompt) <= _QUICK_IDS
    return isinstance(job.prompt, str) and len(job.prompt) <= _QUICK_CHARS
