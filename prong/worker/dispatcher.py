"""The queue worker's loop: take jobs while there is room, run them, stop them, and drain."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from prong.engine.errors import EngineStoppedError
from prong.handler import Handler
from prong.service.job_log import JobLog, WriteLine
from prong.service.watchdog import exit_now
from prong.serving import OutputFormat
from prong.worker.delivery import Delivery
from prong.worker.intake import Intake
from prong.worker.queue_client import QueueClient, describe_failure, failure_status
from prong.worker.taken_jobs import TakenJob

logger = logging.getLogger(__name__)

_HEALTH_INTERVAL_S = 0.05
# How often a worker with no room looks again, if no job has ended meanwhile.
_ROOM_INTERVAL_S = 0.01
# After SIGTERM, how long the open poll is kept for a reply that may be on its way.
_LAST_REPLY_S = 5.0
# How long jobs get to post their own ends, once the engine is lost.
_LAST_POSTS_S = 2.0
# And how long the worker then tries to post the rest as failed.
_FAILURE_POSTS_S = 15.0
_RETRY_S = 1.0
_THROTTLED_S = 5.0


class Heartbeat(Protocol):
    """The ids that RunPod is told are in progress here."""

    def add(self, job_id: str, /) -> None: ...

    def remove(self, job_id: str, /) -> None: ...


class _Running(NamedTuple):
    delivery: Delivery
    task: asyncio.Task[None]


class Dispatcher:
    """Polls RunPod's queue for jobs and stops, and runs each job's `Delivery` as a task."""

    def __init__(
        self,
        client: QueueClient,
        handler: Handler,
        intake: Intake,
        heartbeat: Heartbeat,
        log_job: WriteLine,
        output_format: OutputFormat,
    ) -> None:
        """`log_job` writes a line under a job's id, by which RunPod's console finds it."""
        self._client, self._handler, self._intake = client, handler, intake
        self._heartbeat, self._log_job = heartbeat, log_job
        self._output_format = output_format
        self._jobs: dict[str, _Running] = {}
        self._job_ended = asyncio.Event()
        # While a poll's reply is being read, the stops that have overtaken it; otherwise None.
        self._early_stops: set[str] | None = None
        self._signalled_at = math.inf

    async def run(self, find_fault: Callable[[], str | None]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._drain, number)
        taking = asyncio.create_task(self._take_jobs(find_fault))
        stopping = asyncio.create_task(self._take_stops())
        while not (fault := find_fault()) and (self._jobs or self._may_get_jobs(taking)):
            await asyncio.sleep(_HEALTH_INTERVAL_S)
        taking.cancel()
        if fault and self._jobs:
            await self._fail_jobs(fault)
        stopping.cancel()

    def _drain(self, number: int) -> None:
        if self._signalled_at == math.inf:
            self._signalled_at = time.monotonic()
            hint = "; Ctrl-C again stops at once" * (number == signal.SIGINT)
            logger.info("Stopping once the running jobs and the open poll have finished%s", hint)
        elif number == signal.SIGINT:
            exit_now(128 + number)

    def _may_get_jobs(self, taking: asyncio.Task[None]) -> bool:
        is_reading = self._early_stops is not None
        is_overdue = time.monotonic() > self._signalled_at + _LAST_REPLY_S
        return not taking.done() and (is_reading or not is_overdue)

    async def _take_jobs(self, find_fault: Callable[[], str | None]) -> None:
        while self._signalled_at == math.inf and not find_fault():
            try:
                if count := self._intake.jobs_wanted(held=len(self._jobs)):
                    await self._poll(count)
                else:
                    self._job_ended.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_ROOM_INTERVAL_S):
                            await self._job_ended.wait()
            except Exception as error:
                await _back_off("jobs", error)

    async def _poll(self, count: int) -> None:
        # Only a stop that comes during the reply is kept for it. An earlier one may be for an
        # earlier run of the same id, and running a stopped job costs less than dropping a retry.
        stops: set[str] = set()

        def on_reply() -> None:
            self._early_stops = stops

        try:
            for job in await self._client.take_jobs(count, on_reply):
                if job.id not in stops:
                    self._start(job)
                # It begins, and so counts against the next poll. Streams go on between two jobs.
                await asyncio.sleep(0)
        finally:
            self._early_stops = None

    async def _take_stops(self) -> None:
        while self._client.has_stops:
            try:
                job_ids = await self._client.take_stops()
            except Exception as error:
                await _back_off("stops", error)
                continue
            for job_id in job_ids:
                self._stop(job_id)
            if not job_ids:
                # A server that does not hold the poll must not make this spin.
                await asyncio.sleep(_RETRY_S)

    def _start(self, job: TakenJob) -> None:
        if earlier := self._jobs.get(job.id):
            if not (earlier.delivery.has_failed or earlier.task.cancelling()):
                return  # Running it again would repeat its stream.
            earlier.task.cancel()
        delivery = Delivery(self._client, job, JobLog(job.id, self._log_job), self._output_format)
        task = asyncio.create_task(delivery.run(self._handler))
        task.add_done_callback(partial(self._forget, job.id))
        self._jobs[job.id] = _Running(delivery, task)
        self._heartbeat.add(job.id)

    def _stop(self, job_id: str) -> None:
        if running := self._jobs.get(job_id):
            self._log_job(logging.INFO, job_id, "Stopping job.")
            running.task.cancel()
        elif self._early_stops is not None:
            self._early_stops.add(job_id)

    def _forget(self, job_id: str, task: asyncio.Task[None]) -> None:
        # A retry may have taken the id over.
        if (running := self._jobs.get(job_id)) and running.task is task:
            del self._jobs[job_id]
            self._heartbeat.remove(job_id)
            self._job_ended.set()

    async def _fail_jobs(self, fault: str) -> None:
        """A dead engine's jobs fail by themselves; a stalled one's would wait for ever."""
        await asyncio.wait([each.task for each in self._jobs.values()], timeout=_LAST_POSTS_S)
        stuck = [each.delivery for each in self._jobs.values() if each.task.cancel()]
        error = EngineStoppedError(fault)
        # Before the cancelled tasks run, and write their lines.
        for each in stuck:
            each.log.fail(error)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAILURE_POSTS_S):
                await asyncio.gather(*(each.fail(error) for each in stuck))


async def _back_off(what: str, error: Exception) -> None:
    # A poll that nobody answers is no fault.
    if not isinstance(error, TimeoutError):
        logger.warning("Could not fetch %s: %s", what, describe_failure(error))
        await asyncio.sleep(_THROTTLED_S if failure_status(error) == 429 else _RETRY_S)
