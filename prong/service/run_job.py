"""Prepared jobs, run to their deltas. Every asynchronous interface reads this."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import TYPE_CHECKING

from prong.jobs.job import Job
from prong.service.answer_limits import AnswerLimits, Wording
from prong.service.submission import submitted_async
from prong.service.transport import Transport

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.request import ChoiceDelta
    from prong.engine.search.prepared_request import PreparedRequest

_NATIVE = Wording()
# Apart from the threads that prepare jobs and write replies: a check may take seconds.
_CHECKING = ThreadPoolExecutor(8, "prong-check")


async def run_job(
    engine: Engine,
    job: Job,
    requests: list[PreparedRequest],
    transport: Transport,
    wording: Wording = _NATIVE,
) -> AsyncGenerator[list[ChoiceDelta], None]:
    """Runs a job. Choice i of prompt p gets the index p * n + i.

    A choice's last delta is held back until its answer has passed its schema.
    """
    sizes, check = AnswerLimits(job, requests, transport, wording), requests[0].check
    collector, loop = check and check.start(), asyncio.get_running_loop()
    async with submitted_async(engine.submit(requests, job.stream, sizes.while_running)) as outputs:
        with transport.streaming() if job.stream else nullcontext():
            async for deltas in outputs:
                sizes.check(deltas)
                if check and collector:
                    for finished in collector.finished(deltas):
                        await loop.run_in_executor(_CHECKING, check.verify, finished)
                began = time.monotonic()
                yield deltas
                rest_s = transport.rest_s(time.monotonic() - began)
                # A chunk that ends a choice may be the last, and then nothing is left to gather.
                if rest_s and not deltas[-1].finish_reason:
                    await outputs.rest(rest_s)
