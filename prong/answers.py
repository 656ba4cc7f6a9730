"""Prepared jobs, run to their native choices. Every asynchronous interface reads this."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING

from prong import payload
from prong.choices import Choice, ChoiceWriter
from prong.job import Job
from prong.link import Link
from prong.submission import submitted_async

if TYPE_CHECKING:
    from prong.engine.constraints.answer_check import AnswerCheck, AnswerCollector
    from prong.engine.engine import Engine
    from prong.engine.reply import Reply
    from prong.engine.request import ChoiceDelta
    from prong.engine.search.request import Request

    # Deltas, each list with the position of its prompt.
    _News = list[tuple[int, list[ChoiceDelta]]]

# Apart from the threads that prepare jobs and write replies: a check may take seconds.
_CHECKING = ThreadPoolExecutor(8, "prong-check")


async def answer(
    engine: Engine, job: Job, requests: Sequence[Request], link: Link, least_share: float = 1.0
) -> AsyncGenerator[list[Choice], None]:
    """Runs one job on one or more prompts. Choice i of prompt p gets the index p * n + i.

    `least_share` is for a caller whose wording of the answer can be smaller than the native one.
    """
    if link.limited and not job.stream:
        certain = sum(payload.certain_bytes(job, len(r.prompt), r.max_tokens) for r in requests)
        payload.check_result(certain * least_share)
    writers = [ChoiceWriter(engine, job, request) for request in requests]
    # The engine streams such a job, so that it fails on passing the limit and not at its end.
    watched = link.limited and payload.may_outgrow(job, sum(r.max_tokens for r in requests))
    stream = job.stream or watched
    async with AsyncExitStack() as stack:
        replies = [
            await stack.enter_async_context(submitted_async(engine, request, stream))
            for request in requests
        ]
        if job.stream:
            stack.enter_context(link.streaming())
        read = _as_they_come if stream and len(replies) > 1 else _in_turn
        source: AsyncIterator[_News] = await stack.enter_async_context(aclosing(read(replies)))
        if link.limited:
            source = await stack.enter_async_context(aclosing(_checked(source, job, least_share)))
        if job.params.structure and requests[0].check:
            source = await stack.enter_async_context(aclosing(_verified(source, requests[0].check)))
        if stream and not job.stream:
            source = await stack.enter_async_context(aclosing(_joined(source)))
        async for news in source:
            choices: list[Choice] = []
            for position, deltas in news:
                for choice in await writers[position].write_async(deltas):
                    choice["index"] += position * job.params.n
                    choices.append(choice)
            if choices:
                began = time.monotonic()
                yield choices
                rest_s = link.rest_s(time.monotonic() - began)
                # A chunk that ends a choice may be the last, and then nothing is left to gather.
                if rest_s and not choices[-1]["finish_reason"]:
                    # Several prompts' replies are being read meanwhile.
                    await (replies[0].rest(rest_s) if len(replies) == 1 else asyncio.sleep(rest_s))


async def _checked(
    source: AsyncIterator[_News], job: Job, least_share: float
) -> AsyncGenerator[_News, None]:
    """Fails before the news is written: an answer far past the limit takes gigabytes."""
    least_bytes = 0
    async for news in source:
        new_bytes = sum(payload.least_bytes(job, deltas) for _, deltas in news)
        least_bytes += new_bytes
        if job.stream:
            payload.check_unsent(new_bytes)
        else:
            payload.check_result(least_bytes * least_share)
        yield news


async def _verified(
    source: AsyncIterator[_News], check: AnswerCheck
) -> AsyncGenerator[_News, None]:
    """Holds a choice's last delta back until its answer has passed. One check runs at a time."""
    collectors: dict[int, AnswerCollector] = defaultdict(check.start)
    loop = asyncio.get_running_loop()
    async for news in source:
        for position, deltas in news:
            for finished in collectors[position].finished(deltas):
                await loop.run_in_executor(_CHECKING, check.verify, finished)
        yield news


async def _joined(source: AsyncIterator[_News]) -> AsyncGenerator[_News, None]:
    whole: dict[int, dict[int, ChoiceDelta]] = defaultdict(dict)
    async for news in source:
        for position, deltas in news:
            for delta in deltas:
                if (earlier := whole[position].setdefault(delta.index, delta)) is not delta:
                    earlier.absorb(delta)
    yield [(at, [own[index] for index in sorted(own)]) for at, own in sorted(whole.items())]


async def _in_turn(replies: list[Reply]) -> AsyncGenerator[_News, None]:
    for position, reply in enumerate(replies):
        async for deltas in reply:
            yield [(position, deltas)]


async def _as_they_come(replies: list[Reply]) -> AsyncGenerator[_News, None]:
    readers: list[AsyncIterator[list[ChoiceDelta]]] = [aiter(reply) for reply in replies]
    reads: dict[asyncio.Future[list[ChoiceDelta] | None], int] = {}
    positions: Iterable[int] = range(len(readers))
    try:
        while True:
            reads |= {asyncio.ensure_future(anext(readers[at], None)): at for at in positions}
            if not reads:
                return
            done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            arrived = [(reads.pop(read), read.result()) for read in done]
            news = sorted((at, deltas) for at, deltas in arrived if deltas)
            yield news
            positions = [at for at, _ in news]
    finally:
        for read in reads:
            # Cancelling a read that has failed also keeps asyncio from logging its error.
            read.cancel()
