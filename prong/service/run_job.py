"""Prepared jobs, run to their deltas. Every asynchronous interface reads this."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from prong.jobs.job import Job
from prong.service.answer_limits import AnswerLimits, Wording
from prong.service.job_log import JobLog
from prong.service.transport import Transport

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.output_stream import OutputStream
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
    with JobLog.unstarted().unless_open() as log:
        log.submit(requests, job.stream)
        sizes, check = AnswerLimits(job, requests, transport, wording), requests[0].check
        loop = asyncio.get_running_loop()
        outputs = engine.submit(requests, job.stream, sizes.while_running)
        with _aborting(outputs), transport.streams if job.stream else nullcontext():
            async for deltas in outputs:
                log.count(deltas)
                sizes.check(deltas)
                if check:
                    for answer in check.finished(deltas):
                        await loop.run_in_executor(_CHECKING, check.verify, answer)
                outputs.interval_s = transport.interval_s()
                yield deltas


@contextmanager
def _aborting(outputs: OutputStream) -> Iterator[None]:
    """Aborts the call on the way out, or as soon as the current task is cancelled or fails.

    A generator whose consumer is cancelled between two chunks is closed only by the garbage
    collector, and until then its job would go on generating.
    """

    def abort_if_interrupted(ended: asyncio.Task[Any]) -> None:
        # A task that ends well may have handed the generator on to another.
        if ended.cancelled() or ended.exception():
            outputs.abort()

    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(abort_if_interrupted)
    try:
        yield
    finally:
        task.remove_done_callback(abort_if_interrupted)
        outputs.abort()
