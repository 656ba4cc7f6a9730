"""RunPod's queue on 127.0.0.1, as its SDK sees it."""

import itertools
import json
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qs, urlsplit

TIMEOUT_S = 120

# Without these the SDK's fitness checks connect to a public DNS server.
STAY_ON_LOOPBACK = {"RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true", "RUNPOD_SKIP_GPU_CHECK": "true"}

# RunPod's documented limits. It answers a larger post with a 400.
_MOST_BYTES = {"job-stream": 1_000_000, "job-done": 10_000_000}

_Check = Callable[[], Any]


class Fate(NamedTuple):
    """What becomes of a post."""

    is_stored: bool
    # None closes the connection with no answer.
    status: int | None
    # Until the worker gives up.
    hangs: bool = False


ACCEPTED = Fate(True, 200)
REFUSED = Fate(False, 400)
THROTTLED = Fate(False, 429)
UNAVAILABLE = Fate(False, 503)
BROKEN = Fate(False, 500)
DROPPED = Fate(False, None)
HUNG = Fate(False, None, hangs=True)
# Three ways to lose an acknowledgement.
STORED_THEN_DROPPED = Fate(True, None)
STORED_THEN_HUNG = Fate(True, None, hangs=True)
STORED_THEN_BAD_GATEWAY = Fate(True, 502)


@dataclass
class QueuedJob:
    id: str
    # Bytes are sent as they are, for JSON that Python cannot write.
    input: object
    # A post is recorded at once, and answered after this long.
    post_delay_s: float = 0.0
    # By "job-stream" and "job-done": what becomes of the next posts. Later ones are accepted.
    fates: dict[str, list[Fate]] = field(default_factory=dict)
    # Is given each post's kind and body, which are then neither parsed nor stored.
    listener: Callable[[str, bytes], None] | None = None
    worker: str | None = None
    # On the clock of time.monotonic, which all processes share.
    taken_at: float | None = None
    chunks: list[Any] = field(default_factory=list)
    chunk_bytes: list[int] = field(default_factory=list)
    # The body of each job-done call that was stored.
    results: list[Any] = field(default_factory=list)
    result_bytes: int = 0
    is_cancelled: bool = False
    requeues: int = 0

    def envelope(self) -> bytes:
        text = self.input if isinstance(self.input, bytes) else json.dumps(self.input).encode()
        return b'{"input": %b, "id": "%b"}' % (text, self.id.encode())


class LoopbackQueue:
    def __init__(self, hold_s: float = 20.0) -> None:
        self.hold_s = hold_s
        self.jobs: dict[str, QueuedJob] = {}
        # The job ids of each heartbeat.
        self.pings: list[list[str]] = []
        # How many jobs each poll asked for.
        self.polls: list[int] = []
        self.failing_polls = 0
        # When the last reply with jobs had been written.
        self.jobs_sent_at = 0.0
        # While one of these is cleared, a reply with jobs stalls: before its headers, or its body.
        self.headers_may_leave, self.body_may_leave = threading.Event(), threading.Event()
        self.headers_may_leave.set()
        self.body_may_leave.set()
        self._waiting: deque[QueuedJob] = deque()
        self._stops: list[QueuedJob] = []
        self._ids = itertools.count()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Connection)
        self._server.queue = self
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def environment(self, worker: str = "w1") -> dict[str, str]:
        base = f"http://127.0.0.1:{self._server.server_port}/v2/ep"
        return {
            "RUNPOD_WEBHOOK_GET_JOB": f"{base}/job-take/$ID?gpu=x",
            "RUNPOD_WEBHOOK_POST_STREAM": f"{base}/job-stream/$RUNPOD_POD_ID/$ID?gpu=x",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{base}/job-done/$RUNPOD_POD_ID/$ID?gpu=x",
            "RUNPOD_WEBHOOK_PING": f"{base}/ping/$RUNPOD_POD_ID?gpu=x",
            "RUNPOD_POD_ID": worker,
            "RUNPOD_AI_API_KEY": "fake",
            "RUNPOD_PING_INTERVAL": "1000",
            **STAY_ON_LOOPBACK,
        }

    def submit(self, job_input: object, **link: Any) -> QueuedJob:
        """`link` sets the job's `post_delay_s`, `fates` and `listener`."""
        [job] = self.submit_together([job_input], **link)
        return job

    def submit_together(self, job_inputs: Iterable[object], **link: Any) -> list[QueuedJob]:
        """One poll takes them all, if the worker has the slots."""
        with self._changed:
            jobs = [QueuedJob(f"job-{next(self._ids)}", each, **link) for each in job_inputs]
            self.jobs |= {job.id: job for job in jobs}
            self._waiting += jobs
            self._changed.notify_all()
        return jobs

    def cancel(self, job: QueuedJob) -> None:
        with self._changed:
            job.is_cancelled = True
            if job.worker is None:
                self._waiting.remove(job)
            else:
                self._stops.append(job)
                self._changed.notify_all()

    def retry(self, job: QueuedJob) -> QueuedJob:
        """As the platform's `/retry` does: a fresh run, under the same id."""
        with self._changed:
            again = self.jobs[job.id] = QueuedJob(job.id, job.input)
            self._waiting.append(again)
            self._changed.notify_all()
        return again

    def requeue(self, worker: str) -> list[QueuedJob]:
        """As the platform does once a worker has gone: its open jobs start again elsewhere."""
        with self._changed:
            own = (job for job in self.jobs.values() if job.worker == worker)
            jobs = [job for job in own if not (job.results or job.is_cancelled)]
            for job in jobs:
                job.worker, job.chunks, job.chunk_bytes = None, [], []
                job.requeues += 1
            self._waiting.extendleft(jobs)
            self._changed.notify_all()
        return jobs

    def wait(self, condition: _Check, timeout_s: float = TIMEOUT_S) -> Any:
        """Returns the first true value of `condition()`, which may also watch other things."""
        deadline = time.monotonic() + timeout_s
        with self._changed:
            while not (value := condition()):
                if time.monotonic() > deadline:
                    raise TimeoutError("the awaited condition never held")
                self._changed.wait(0.02)
        return value

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hold(self, ready: _Check, is_connected: _Check) -> bool:
        """A long poll. The lock is held on entry and on return."""
        self._changed.wait_for(lambda: self._closed.is_set() or ready(), self.hold_s)
        return bool(ready() and is_connected())

    def _take(self, worker: str, count: int, is_connected: _Check) -> list[bytes]:
        with self._changed:
            self.polls.append(count)
            self._changed.notify_all()
            if not self._hold(lambda: self._waiting, is_connected):
                return []
            jobs = [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]
            for job in jobs:
                job.worker, job.taken_at = worker, time.monotonic()
            return [job.envelope() for job in jobs]

    def _take_stops(self, worker: str, is_connected: _Check) -> list[str]:
        def stops() -> list[str]:
            return [job.id for job in self._stops if job.worker == worker]

        with self._changed:
            job_ids = stops() if self._hold(stops, is_connected) else []
            self._stops = [job for job in self._stops if job.id not in job_ids]
            return job_ids

    def _receive(self, kind: str, worker: str, job_id: str, body: bytes) -> Fate:
        job = self.jobs[job_id]
        posted = {} if job.listener else json.loads(body.decode(), parse_constant=_refuse_constant)
        with self._changed:
            if job.worker != worker or len(body) > _MOST_BYTES[kind]:
                return REFUSED
            fate, *later = job.fates.get(kind) or [ACCEPTED]
            job.fates = job.fates | {kind: later}
            if not fate.is_stored:
                return fate
            if job.listener:
                job.listener(kind, body)
            elif kind == "job-stream":
                job.chunks.append(posted["output"])
                job.chunk_bytes.append(len(body))
            else:
                job.results.append(posted)
                job.result_bytes = len(body)
            self._changed.notify_all()
        self._closed.wait(job.post_delay_s)
        return fate


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    queue: LoopbackQueue


class _Connection(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def handle(self) -> None:
        # A worker hangs up on its polls when it stops, and on the posts of a cancelled job.
        with suppress(ConnectionError):
            super().handle()

    def finish(self) -> None:
        with suppress(ConnectionError):
            super().finish()

    def do_GET(self) -> None:
        queue, url = self.server.queue, urlsplit(self.path)
        kind, worker = url.path.split("/")[3:]
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if kind == "ping":
            queue.pings.append(query["job_id"].split(",") if "job_id" in query else [])
            self._send(200, {})
        elif kind == "job-stop":
            job_ids = queue._take_stops(worker, self._is_connected)
            self._send(200, {"jobsToStop": job_ids}) if job_ids else self._send(204)
        elif queue.failing_polls:
            queue.failing_polls -= 1
            self._send(500, {})
        elif jobs := queue._take(worker, int(query.get("batch_size", 1)), self._is_connected):
            body = b"[%b]" % b",".join(jobs) if kind == "job-take-batch" else jobs[0]
            queue.headers_may_leave.wait(TIMEOUT_S)
            self._send_headers(200, len(body))
            if not queue.body_may_leave.is_set():
                self.wfile.flush()
                queue.body_may_leave.wait(TIMEOUT_S)
            self.wfile.write(body)
            queue.jobs_sent_at = time.monotonic()
        else:
            self._send(204)

    def do_POST(self) -> None:
        kind, worker, job_id = urlsplit(self.path).path.split("/")[3:]
        size = int(self.headers["Content-Length"])
        body = self.rfile.read(size)
        if len(body) < size:
            return
        fate = self.server.queue._receive(kind, worker, job_id, body)
        if fate.hangs:
            self.connection.recv(1)
        if fate.status is None:
            self.close_connection = True
        else:
            self._send(fate.status, {})

    def _is_connected(self) -> bool:
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        return not poller.poll(0) or bool(self.connection.recv(1, socket.MSG_PEEK))

    def _send(self, status: int, value: object = None) -> None:
        body = b"" if value is None else json.dumps(value).encode()
        self._send_headers(status, len(body))
        self.wfile.write(body)

    def _send_headers(self, status: int, size: int) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(size))
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass
