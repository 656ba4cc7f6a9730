"""A job's way into the engine: tokenise it, prepare it, submit it, and never leave it running."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from prong.engine.errors import ContextTooLongError, RequestError
from prong.engine.request import Tick, go_on
from prong.jobs import limits
from prong.jobs.job import Chat, Job, Source
from prong.service.off_loop import off_loop

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.output_stream import OutputStream
    from prong.engine.request import ChoiceDelta
    from prong.engine.search.prepared_request import PreparedRequest

# Entered around all that a job waits for before it reaches the engine.
Preparing = Callable[[], AbstractContextManager[None]]

# Below these, preparing a job takes about a millisecond, which a thread would only add to.
_QUICK_CHARS = 2048
_QUICK_IDS = 8192
_SHORTEN = "shorten it, or set truncate_prompt_tokens"
# Apart from the threads that prepare jobs and write replies: a template may take seconds.
_RENDERING = ThreadPoolExecutor(32, "prong-chat")


def prepare(engine: Engine, job: Job, tick: Tick = go_on) -> list[PreparedRequest]:
    """A request for each of the job's prompts. Can block. Raises RequestError."""
    ids = (_prompt_ids(engine, job, prompt, tick) for prompt in job.prompts)
    return engine.prepare(ids, job.params, tick)


async def prepare_async(engine: Engine, job: Job) -> list[PreparedRequest]:
    if isinstance(chat := job.prompts[0], Chat):
        job = replace(job, prompts=[await chat_ids(engine, job, lambda: chat)])
    return prepare(engine, job) if _is_quick(job) else await off_loop(partial(prepare, engine, job))


async def chat_ids(engine: Engine, job: Job, make_chat: Callable[[], Chat]) -> list[int]:
    """A chat's token ids. `make_chat` runs on the thread that renders."""
    loop = asyncio.get_running_loop()
    text = await loop.run_in_executor(_RENDERING, lambda: _render(engine, make_chat()))
    encode = partial(_encode, engine, job, text, "messages")
    return encode(go_on) if len(text) <= _QUICK_CHARS else await off_loop(encode)


@contextmanager
def submitted(outputs: OutputStream) -> Iterator[OutputStream]:
    """Aborts the call on the way out."""
    try:
        yield outputs
    finally:
        outputs.abort()


def verified(request: PreparedRequest, outputs: OutputStream) -> Iterator[list[ChoiceDelta]]:
    """The stream's deltas, with a choice's last held back until its answer has passed."""
    if (check := request.check) is None:
        yield from outputs
        return
    collector = check.start()
    for deltas in outputs:
        for answer in collector.finished(deltas):
            check.verify(answer)
        yield deltas


@asynccontextmanager
async def submitted_async(outputs: OutputStream) -> AsyncIterator[OutputStream]:
    """As `submitted`, but it also aborts when the current task is cancelled or fails.

    A generator whose consumer is cancelled between two chunks is closed only by the garbage
    collector, and until then its job would go on generating.
    """
    task = asyncio.current_task()
    assert task is not None
    with submitted(outputs):

        def abort_if_interrupted(ended: asyncio.Task[Any]) -> None:
            # A task that ends well may have handed the generator on to another.
            if ended.cancelled() or ended.exception():
                outputs.abort()

        task.add_done_callback(abort_if_interrupted)
        try:
            yield outputs
        finally:
            task.remove_done_callback(abort_if_interrupted)


def _prompt_ids(engine: Engine, job: Job, prompt: Source, tick: Tick) -> list[int]:
    if isinstance(prompt, list):
        return prompt
    if isinstance(prompt, str):
        return _encode(engine, job, prompt, "prompt", tick)
    # A template may leave parts of a chat out, or repeat them, so only its rendering tells.
    return _encode(engine, job, _render(engine, prompt), "messages", tick)


def _render(engine: Engine, chat: Chat) -> str:
    return engine.tokenizer.render_chat(chat.messages, **chat.template_kwargs)


def _encode(engine: Engine, job: Job, text: str, field: str, tick: Tick) -> list[int]:
    """A text's ids. It holds no more of a long text's than could be used."""
    if _too_long(engine, job, len(text)):
        raise _refusal(engine, job, field, len(text))
    context, keep = engine.max_model_len, job.params.truncate_prompt_tokens
    ids: list[int] = []
    for run in engine.tokenizer.encode_runs(text, field, framed=field == "prompt"):
        tick()
        if len(ids) > context:
            raise ContextTooLongError(field, f"it has over {context} tokens; {_SHORTEN}")
        ids += run
        if keep:
            del ids[: -(context if keep == -1 else keep)]
    return ids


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
        problem = f"{chars} characters cannot fit the context of {engine.max_model_len} tokens"
        return ContextTooLongError(field, f"{problem}; {_SHORTEN}")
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
    # The first search with stops indexes the vocabulary.
    if len(job.prompts) > 1 or (params.use_beam_search and params.stop):
        return False
    [prompt] = job.prompts
    return not isinstance(prompt, Chat) and len(prompt) <= (
        _QUICK_CHARS if isinstance(prompt, str) else _QUICK_IDS
    )
