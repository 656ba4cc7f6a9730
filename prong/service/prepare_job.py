"""Prepares a job for the engine: renders its chat, tokenises it, and makes its requests."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from prong.engine.errors import ContextTooLongError, RequestError
from prong.engine.request import Tick, go_on
from prong.engine.scheduling.sequence_group import Prompt
from prong.engine.text.truncation import fitted_ids
from prong.jobs import limits
from prong.jobs.job import Chat, Job, Source
from prong.service.off_loop import off_loop

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.search.prepared_request import PreparedRequest

# Below these, preparing a job takes about a millisecond, which a thread would only add to.
_QUICK_CHARS = 2048
_QUICK_IDS = 8192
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
    text = await chat_text(engine, make_chat)
    encode = partial(_encode, engine, job, text, "messages")
    return encode(go_on) if len(text) <= _QUICK_CHARS else await off_loop(encode)


async def chat_text(engine: Engine, make_chat: Callable[[], Chat]) -> str:
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_RENDERING, lambda: _render(engine, make_chat()))


async def all_ids(engine: Engine, job: Job, text: str, field: str) -> list[int]:
    """A text's ids, whether or not the context could hold them."""
    if len(text) > (most := limits.MAX_TRUNCATED_PROMPT_CHARS):
        raise RequestError(field, f"has {len(text)} characters, and at most {most} are tokenised")

    def encode(tick: Tick) -> list[int]:
        return [*chain.from_iterable(_runs(engine, job, text, field, tick))]

    return encode(go_on) if len(text) <= _QUICK_CHARS else await off_loop(encode)


def _prompt_ids(engine: Engine, job: Job, prompt: Source, tick: Tick) -> list[int] | Prompt:
    if isinstance(prompt, list | Prompt):
        return prompt
    if isinstance(prompt, str):
        return _encode(engine, job, prompt, "prompt", tick)
    # A template may leave parts of a chat out, or repeat them, so only its rendering tells.
    return _encode(engine, job, _render(engine, prompt), "messages", tick)


def _render(engine: Engine, chat: Chat) -> str:
    return engine.tokenizer.render_chat(chat.messages, **chat.template_kwargs)


def _encode(engine: Engine, job: Job, text: str, field: str, tick: Tick) -> list[int]:
    _check_chars(engine, job, field, len(text))
    runs = _runs(engine, job, text, field, tick)
    return fitted_ids(runs, job.params, engine.max_model_len, field)


def _runs(engine: Engine, job: Job, text: str, field: str, tick: Tick) -> Iterator[list[int]]:
    # A chat's template writes its own special tokens.
    framed = field == "prompt" if job.add_special_tokens is None else job.add_special_tokens
    for run in engine.tokenizer.encode_runs(text, field, framed=framed):
        tick()
        yield run


def _check_chars(engine: Engine, job: Job, field: str, chars: int) -> None:
    """Refuses a text that is too long to be worth tokenising."""
    context = engine.max_model_len
    # The first test spares most jobs the second, whose first use reads the whole vocabulary.
    if chars <= context or chars <= (could_fit := engine.tokenizer.max_token_chars * context):
        return
    if job.params.truncate_prompt_tokens is None:
        raise ContextTooLongError(field, f"{chars} characters", context)
    if chars > (most := max(could_fit, limits.MAX_TRUNCATED_PROMPT_CHARS)):
        raise RequestError(field, f"has {chars} characters, and at most {most} can be truncated")


def _is_quick(job: Job) -> bool:
    params, prompt = job.params, job.prompts[0]
    return not (
        len(job.prompts) > 1
        or isinstance(prompt, Chat)
        or len(prompt) > (_QUICK_CHARS if isinstance(prompt, str) else _QUICK_IDS)
        or any((params.structure, params.bad_words, params.force_words, params.logits_processors))
        or len(params.allowed_token_ids or ()) + len(params.stop_token_ids) > _QUICK_IDS
        or sum(map(len, params.stop)) > _QUICK_CHARS
        # The first search with stops indexes the vocabulary.
        or (params.use_beam_search and params.stop)
    )
