"""A call, over HTTP or through the queue.

No answer is parsed or kept, so that this process never holds its GIL for long, which would look
like a stall of the neighbour's stream.
"""

import re
import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from http.client import HTTPConnection, HTTPException

from benchmarks.limits.cases import Factors, path
from benchmarks.loopback import LoopbackQueue

# In OpenAI's error, which the queue holds as JSON text, and in a native one.
_OPENAI_ERROR = re.compile(rb'"error\\?":\{\\?"message\\?":\\?"(.*?)\\?",\\?"type')
_NATIVE_ERROR = re.compile(rb'\{"error":"(.*)"')
_TAIL_BYTES = 4096
# Just short of the time after which the worker gives up on a post.
_UNREAD_S = 25


class Call(ABC):
    def __init__(self) -> None:
        self.arrivals: list[float] = []
        self.error: str | None = None
        # From the end of the upload to the end of the answer. None while it runs.
        self.seconds: float | None = None

    @abstractmethod
    def leave(self) -> None: ...


class HttpCall(Call):
    def __init__(self, address: str, case: Factors, body: bytes) -> None:
        super().__init__()
        self._connection = HTTPConnection(address.removeprefix("http://"))
        self._connection.connect()
        self._socket, self._has_left = self._connection.sock, threading.Event()
        threading.Thread(target=self._run, args=(case, body), daemon=True).start()

    def _run(self, case: Factors, body: bytes) -> None:
        sent_at, tail = time.monotonic(), b""
        try:
            self._connection.request("POST", path(case), body)
            sent_at = time.monotonic()
            response = self._connection.getresponse()
            if case.get("stream") == "unread" and response.status == 200:
                self._has_left.wait()
                return
            while data := response.read1(1 << 20):
                self.arrivals.append(time.monotonic())
                tail = (tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            if error := _OPENAI_ERROR.search(tail):
                self.error = error[1].decode()
            elif response.status != 200:
                self.error = f"status {response.status}"
        except (OSError, HTTPException):
            self.error = "the connection broke"
        finally:
            self._connection.close()
        self.seconds = time.monotonic() - sent_at

    def leave(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._has_left.set()


class QueueCall(Call):
    def __init__(self, queue: LoopbackQueue, case: Factors, body: bytes) -> None:
        super().__init__()
        self._queue = queue
        delay_s = _UNREAD_S if case.get("stream") == "unread" else 0
        self.job = queue.submit(body, listener=self._receive, post_delay_s=delay_s)

    def _receive(self, kind: str, body: bytes) -> None:
        self.arrivals.append(time.monotonic())
        is_error = body.startswith((b'{"error"', b'{"output":"data: {\\"error'))
        if is_error and (error := _OPENAI_ERROR.search(body) or _NATIVE_ERROR.match(body)):
            self.error = error[1].decode()
        if is_error or kind == "job-done":
            self.job.post_delay_s = 0
        if kind == "job-done":
            self.seconds = max(time.monotonic() - self._queue.jobs_sent_at, 0)

    def leave(self) -> None:
        if self.seconds is None and not self.job.is_cancelled:
            self._queue.cancel(self.job)
