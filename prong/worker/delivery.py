"""One job's way back to RunPod: each of its chunks once and then its result, or else an error."""

import logging
from contextlib import aclosing, suppress

import orjson

from prong.handler import Handler, failure_chunks, is_failure
from prong.service import payload
from prong.service.job_log import JobLog
from prong.serving import OutputFormat
from prong.worker.queue_client import DeliveryError, QueueClient
from prong.worker.taken_jobs import TakenJob

logger = logging.getLogger(__name__)


class Delivery:
    """Runs one taken job through the handler, and posts what it yields to RunPod."""

    def __init__(
        self, client: QueueClient, job: TakenJob, log: JobLog, output_format: OutputFormat
    ) -> None:
        self._client, self._job, self.log = client, job, log
        self._output_format = output_format
        self._stream_has_ended = False
        # From then on, RunPod may hand the same id over again, as a retry.
        self.has_failed = False

    async def run(self, handler: Handler) -> None:
        with self.log:
            await self._deliver(handler)

    async def _deliver(self, handler: Handler) -> None:
        if self._job.refusal:
            return await self.fail(self._job.refusal)
        try:
            result = await self._post_chunks(handler)
            self._stream_has_ended = True
            await self._client.post_result(self._job.id, result)
        except Exception as error:
            await self.fail(error)

    async def fail(self, error: Exception) -> None:
        self.has_failed = True
        self.log.fail(error)
        *chunks, result = failure_chunks(self._job.envelope, error, self._output_format)
        with suppress(DeliveryError):
            for chunk in () if self._stream_has_ended else chunks:
                await self._client.post_chunk(self._job.id, _output(orjson.dumps(chunk)))
        try:
            await self._client.post_result(self._job.id, orjson.dumps(result))
        except DeliveryError as lost:
            logger.error("Job %s is left with no result: %s", self._job.id, lost.problem)

    async def _post_chunks(self, handler: Handler) -> bytes:
        """Returns the body of the result."""
        result = _Result()
        async with aclosing(handler(self._job.envelope)) as chunks:
            async for chunk in chunks:
                if is_failure(chunk):
                    self.has_failed = True
                    return orjson.dumps(chunk)
                text = orjson.dumps(chunk)
                result.add(text)
                # The handler lets only an unstreamed answer be larger, and the result holds that.
                if len(text) <= payload.CHUNK_ROOM:
                    await self._client.post_chunk(self._job.id, _output(text))
        return result.body()


class _Result:
    """The list of a job's chunks, or a note in its place once RunPod would refuse it."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._count = self._size = 0

    def add(self, chunk: bytes) -> None:
        self._count += 1
        self._size += len(chunk) + len(b",")
        self._chunks.append(chunk)
        if self._size > payload.result_room():
            self._chunks.clear()

    def body(self) -> bytes:
        if self._size <= payload.result_room():
            return _output(b"[%b]" % b",".join(self._chunks))
        return _output(orjson.dumps({"streamed_only": True, "chunks": self._count}))


def _output(value: bytes) -> bytes:
    return b'{"output":%b}' % value
