"""All that touches RunPod's SDK. It leans on the SDK's internals, so its version is pinned."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import runpod
from aiohttp import ClientError, ClientResponseError
from runpod.http_client import AsyncClientSession, TooManyRequests
from runpod.serverless.modules import rp_http, rp_scale

from prong import limits
from prong.handler import Handler

logger = logging.getLogger(__name__)

_HEALTH_INTERVAL_S = 0.05
# How long jobs get to post their own ends, once the engine is lost.
_LAST_POSTS_S = 2.0
# And how long the worker then tries to post the rest as failed.
_FAILURE_POSTS_S = 15.0
_RETRY_S = 1.0
_THROTTLED_S = 5.0
_LONGEST_PAUSE_S = 8.0
# How long a stop waits for its job: the two come by different connections, in either order.
_EARLY_STOP_S = 10.0
# The refusals, short of a server's error, that may pass: a timeout and throttling.
_PASSING_STATUSES = (408, 429)


def run(handler: Handler, max_concurrency: int, find_fault: Callable[[], str | None]) -> None:
    """Returns once SIGTERM has let the running jobs finish, or a fault has failed them."""
    rp_scale.JobScaler = partial(_Dispatcher, max_concurrency, find_fault)
    rp_http._transmit = partial(_keep_posting, rp_http._transmit)
    runpod.serverless.start({"handler": handler, "return_aggregate_stream": True})


async def _keep_posting(
    transmit: Callable[..., Awaitable[None]], session: Any, url: str, body: str
) -> None:
    """The SDK drops a post after three server errors, or one broken connection."""
    job_id, pause_s = session.headers["X-Request-ID"], _RETRY_S / 4
    try:
        async with asyncio.timeout(limits.MAX_POST_S):
            while True:
                try:
                    return await transmit(session, url, body)
                except ClientError as error:
                    status = error.status if isinstance(error, ClientResponseError) else 500
                    if status < 500 and status not in _PASSING_STATUSES:
                        raise
                    logger.warning("Posting job %s again after %s", job_id, type(error).__name__)
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
                session.headers["X-Request-ID"] = job_id
    except TimeoutError:
        # The SDK logs this type, and goes on with the job.
        raise ClientError(f"no post was accepted in {limits.MAX_POST_S} s") from None


class _Dispatcher(rp_scale.JobScaler):
    """The SDK's job loop without its sleeps, its calls to the platform unchanged.

    The SDK's own looks for a fetched job every 100 ms and for a free slot every second, and it
    loses a job that arrives during a shutdown.
    """

    def __init__(
        self, max_concurrency: int, find_fault: Callable[[], str | None], config: dict[str, Any]
    ) -> None:
        super().__init__(config)
        self._max_concurrency = max_concurrency
        self._find_fault = find_fault
        # When each stop that found no job expires.
        self._early_stops: dict[str, float] = {}

    async def stop_job(self, job_id: str) -> bool:
        if not await super().stop_job(job_id):
            now = time.monotonic()
            self._early_stops = {job: end for job, end in self._early_stops.items() if end > now}
            self._early_stops[job_id] = now + _EARLY_STOP_S
        return True

    async def run(self) -> None:
        async with AsyncClientSession() as session:
            intake = asyncio.create_task(self._take_jobs(session))
            stops = asyncio.create_task(self.monitor_stop_signals(session))
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, intake.cancel)
            while not (fault := self._find_fault()) and (self.jobs_tasks or not intake.done()):
                await asyncio.sleep(_HEALTH_INTERVAL_S)
            intake.cancel()
            if fault and self.jobs_tasks:
                await self._fail_jobs(session, fault)
            self.kill_worker()
            stops.cancel()

    async def _take_jobs(self, session: Any) -> None:
        while not self._find_fault():
            free_slots = self._max_concurrency - len(self.jobs_tasks)
            if free_slots <= 0:
                await asyncio.wait(self.jobs_tasks.values(), return_when=asyncio.FIRST_COMPLETED)
                continue
            try:
                async with asyncio.timeout(self.jobs_fetcher_timeout):
                    jobs = await self.jobs_fetcher(session, free_slots)
                for job in jobs or ():
                    self._start(session, job)
                # The new jobs reach the engine before the next poll is sent.
                await asyncio.sleep(0)
            except TimeoutError:
                pass
            except Exception as error:
                logger.warning("Could not fetch jobs: %s", type(error).__name__)
                await asyncio.sleep(_THROTTLED_S if type(error) is TooManyRequests else _RETRY_S)

    def _start(self, session: Any, job: dict[str, Any]) -> None:
        job_id = job["id"]
        if job_id in self.jobs_tasks or self._early_stops.pop(job_id, 0) > time.monotonic():
            return
        # The heartbeat reports these ids, and the stop channel cancels these tasks.
        self.job_progress.add(job_id)
        task = asyncio.create_task(self.jobs_handler(session, self.config, job))
        self.jobs_tasks[job_id] = task
        task.add_done_callback(partial(self._forget, job_id))

    def _forget(self, job_id: str, task: asyncio.Task[None]) -> None:
        del self.jobs_tasks[job_id]
        self.job_progress.remove(job_id)
        if not task.cancelled() and (error := task.exception()):
            logger.error("Could not post job %s: %s", job_id, type(error).__name__)

    async def _fail_jobs(self, session: Any, fault: str) -> None:
        """A dead engine's jobs fail by themselves; a stalled one's would wait for ever."""
        await asyncio.wait(self.jobs_tasks.values(), timeout=_LAST_POSTS_S)
        stuck = [job_id for job_id, task in self.jobs_tasks.items() if task.cancel()]
        result = {"error": f"engine: {fault}"}
        posts = [rp_http.send_result(session, result, {"id": each}, True) for each in stuck]
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAILURE_POSTS_S):
                await asyncio.gather(*posts, return_exceptions=True)
