"""The worker's four calls to RunPod's queue: take jobs, take stops, post a chunk, post a result."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aiohttp import (
    ClientConnectorError,
    ClientError,
    ClientResponseError,
    ClientSession,
    ClientTimeout,
    ConnectionTimeoutError,
)

from prong.engine.errors import InternalError
from prong.jobs import limits
from prong.worker.taken_jobs import TakenJob, read_jobs

logger = logging.getLogger(__name__)

# No total, which could cut off a reply that holds jobs.
_POLL_TIMEOUT = ClientTimeout(connect=30, sock_read=90)
# RunPod answers a poll with a 400 while FlashBoot is on.
_NO_JOBS = (204, 400)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8.0
# These say that a request was not acted on. Any other 5xx may come after it was.
_TURNED_AWAY = (408, 429, 503)
# The SDK's own label, though the body is JSON.
_POST_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}


class QueueUrls(NamedTuple):
    """The addresses of the queue's four calls, as the SDK gives them."""

    # For a given number of jobs.
    take: Callable[[int], str]
    stops: str | None
    # In these two, $ID stands for the job's id.
    chunk: str
    result: str


class DeliveryError(InternalError):
    """A post did not arrive, or nobody can tell whether it did."""

    def __init__(self, what: str, cause: Exception) -> None:
        problem = f"{what} could not be delivered to RunPod ({describe_failure(cause)})"
        super().__init__("worker", f"{problem}; send the job again")


class QueueClient:
    """The HTTP client of RunPod's queue. It repeats a failed post only where that is safe."""

    def __init__(self, session: ClientSession, urls: QueueUrls) -> None:
        self._session, self._urls = session, urls
        self.has_stops = urls.stops is not None

    async def take_jobs(self, count: int, on_reply: Callable[[], None]) -> list[TakenJob]:
        """A long poll. `on_reply` is called as a reply with jobs begins to arrive."""
        async with self._session.get(self._urls.take(count), timeout=_POLL_TIMEOUT) as response:
            if response.status in _NO_JOBS:
                return []
            response.raise_for_status()
            on_reply()
            return await read_jobs(await response.read())

    async def take_stops(self) -> list[str]:
        """A long poll for the ids of jobs that were cancelled or ran out of time."""
        async with self._session.get(self._urls.stops or "", timeout=_POLL_TIMEOUT) as response:
            response.raise_for_status()
            reply = None if response.status == 204 else await response.json(content_type=None)
        return list(map(str, (reply or {}).get("jobsToStop") or ()))

    async def post_chunk(self, job_id: str, body: bytes) -> None:
        """Posts a chunk, or raises DeliveryError. One that may have arrived is not resent."""
        await self._post("a chunk", self._urls.chunk, job_id, body, _surely_did_not_arrive)

    async def post_result(self, job_id: str, body: bytes) -> None:
        """Posts the result, or raises DeliveryError. A job has only one, so resending is safe."""
        await self._post("the result", self._urls.result, job_id, body, _may_pass)

    async def _post(
        self, what: str, url: str, job_id: str, body: bytes, may_repeat: Callable[[Exception], bool]
    ) -> None:
        deadline, pause_s = time.monotonic() + limits.MAX_POST_S, _FIRST_PAUSE_S
        while True:
            try:
                return await self._post_once(url.replace("$ID", job_id), job_id, body)
            except (ClientError, TimeoutError) as error:
                if not may_repeat(error) or time.monotonic() + pause_s > deadline:
                    raise DeliveryError(what, error) from None
                logger.warning("Posting job %s again after %s", job_id, describe_failure(error))
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _post_once(self, url: str, job_id: str, body: bytes) -> None:
        # Connecting times out first, and with an error of its own: then nothing has been sent.
        timeout = ClientTimeout(limits.MAX_POST_TRY_S, connect=limits.MAX_POST_TRY_S / 2)
        headers = _POST_HEADERS | {"X-Request-ID": job_id}
        async with self._session.post(url, data=body, headers=headers, timeout=timeout) as response:
            response.raise_for_status()
            # The status has settled it. Reading the rest only keeps the connection for reuse.
            with suppress(ClientError, TimeoutError):
                await response.read()


def failure_status(error: Exception) -> int | None:
    return error.status if isinstance(error, ClientResponseError) else None


def describe_failure(error: Exception) -> str:
    """A failure's status or type. Its own message is left out, since that holds the URL."""
    status = failure_status(error)
    return f"status {status}" if status else type(error).__name__


def _surely_did_not_arrive(error: Exception) -> bool:
    never_connected = isinstance(error, ClientConnectorError | ConnectionTimeoutError)
    return never_connected or failure_status(error) in _TURNED_AWAY


def _may_pass(error: Exception) -> bool:
    status = failure_status(error)
    return status is None or status >= 500 or status in _TURNED_AWAY
