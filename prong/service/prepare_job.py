"""Prepares a job for the engine: renders its chat, tokenises it, and makes its requests."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

from prong.engine.errors import ContextTooLongError, FieldError, RequestError
from prong.engine.request import Picture, Tick, go_on
from prong.engine.scheduling.sequence_group import Prompt
from prong.engine.text.truncation import fitted_ids
from prong.jobs import limits
from prong.jobs.job import Chat, Job, Source
from prong.jobs.messages import Message, SentImage, split_images
from prong.service.blocking import background_loop, wait_for
from prong.service.off_loop import off_loop

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.search.prepared_request import PreparedRequest

# Below these, preparing a job takes about a millisecond, which a thread would only add to.
_QUICK_CHARS = 2048
_QUICK_IDS = 8192
# Apart from the threads that prepare jobs and write replies: a template may take seconds.
_RENDERING = ThreadPoolExecutor(32, "prong-chat")

# Rewords a chat's messages for the model's template.
Shape = Callable[[list[Message]], list[Message]]
_Result = TypeVar("_Result")


def prepare(engine: Engine, job: Job, tick: Tick = go_on) -> list[PreparedRequest]:
    """A request for each of the job's prompts. Can block. Raises RequestError."""
    ids = (_prompt_ids(engine, job, prompt, tick) for prompt in job.prompts)
    return engine.prepare(ids, job.params, tick)


async def prepare_async(engine: Engine, job: Job) -> list[PreparedRequest]:
    if isinstance(job.prompts[0], Chat):
        job = replace(job, prompts=[await chat_prompt(engine, job)])
    return prepare(engine, job) if _is_quick(job) else await off_loop(partial(prepare, engine, job))


async def chat_prompt(engine: Engine, job: Job, shape: Shape = list) -> list[int] | Prompt:
    """The prompt of the job's chat. `shape` runs on the thread that renders."""
    text, images = await _render_async(engine, job, shape)
    if images:
        return await _image_prompt(engine, job, text, images)
    encode = partial(_encode, engine, job, text, "messages")
    return encode(go_on) if len(text) <= _QUICK_CHARS else await off_loop(encode)


async def all_chat_ids(engine: Engine, job: Job, shape: Shape) -> list[int]:
    """The ids of the job's chat, whether or not the context could hold them."""
    text, images = await _render_async(engine, job, shape)
    if not images:
        return await all_ids(engine, job, text, "messages")
    _check_countable(text, "messages")
    assert engine.vision
    return await _with_pictures(engine, images, partial(engine.vision.token_ids, text))


async def all_ids(engine: Engine, job: Job, text: str, field: str) -> list[int]:
    """A text's ids, whether or not the context could hold them."""
    _check_countable(text, field)

    def encode(tick: Tick) -> list[int]:
        return [*chain.from_iterable(_runs(engine, job, text, field, tick))]

    return encode(go_on) if len(text) <= _QUICK_CHARS else await off_loop(encode)


def _check_countable(text: str, field: str) -> None:
    if len(text) > (most := limits.MAX_TRUNCATED_PROMPT_CHARS):
        raise RequestError(field, f"has {len(text)} characters, and at most {most} are tokenised")


def _prompt_ids(engine: Engine, job: Job, prompt: Source, tick: Tick) -> list[int] | Prompt:
    if isinstance(prompt, list | Prompt):
        return prompt
    if isinstance(prompt, str):
        return _encode(engine, job, prompt, "prompt", tick)
    # A template may leave parts of a chat out, or repeat them, so only its rendering tells.
    text, images = _render(engine, job, list)
    if images:
        return wait_for(_image_prompt(engine, job, text, images))
    return _encode(engine, job, text, "messages", tick)


async def _render_async(engine: Engine, job: Job, shape: Shape) -> tuple[str, list[SentImage]]:
    return await asyncio.get_running_loop().run_in_executor(_RENDERING, _render, engine, job, shape)


def _render(engine: Engine, job: Job, shape: Shape) -> tuple[str, list[SentImage]]:
    """The text of the job's chat, and its images in the order of their placeholders."""
    [chat] = job.prompts
    assert isinstance(chat, Chat)
    messages, images = split_images(chat.messages)
    if not images:
        return engine.tokenizer.render_chat(shape(messages), **chat.template_kwargs), []
    _check_images(engine, job, images)
    text, order = engine.tokenizer.render_with_images(shape(messages), chat.template_kwargs)
    return text, [images[number] for number in order]


def _check_images(engine: Engine, job: Job, images: list[SentImage]) -> None:
    config = engine.config
    most = config.limit_mm_per_prompt.get("image", limits.MAX_IMAGES)
    if len(images) > most:
        problem = f"the chat has {len(images)} images, and LIMIT_MM_PER_PROMPT allows {most}"
        raise FieldError(images[most].field, problem)
    if engine.vision is None:
        cause = "it reads only text, or the start's log says why its tower was left out"
        cause = "LANGUAGE_MODEL_ONLY is set" if config.language_model_only else cause
        raise FieldError(images[0].field, f"this model takes no images, since {cause}")
    if job.add_special_tokens:
        raise FieldError("add_special_tokens", "should be false for a chat that has images")


async def _image_prompt(engine: Engine, job: Job, text: str, images: list[SentImage]) -> Prompt:
    _check_chars(engine, job, "messages", len(text))
    assert engine.vision
    return await _with_pictures(engine, images, partial(engine.vision.prompt, text))


async def _with_pictures(
    engine: Engine, images: list[SentImage], use: Callable[[Sequence[Picture], Tick], _Result]
) -> _Result:
    async def run() -> _Result:
        # Imported here, so that neither the start nor the worker's loop waits for Pillow.
        from prong.service.image_prompts import with_pictures

        return await with_pictures(images, engine.config, use)

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), background_loop()))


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
