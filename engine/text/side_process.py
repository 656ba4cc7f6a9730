"""A second Python process that runs functions for this one, with some packages hidden from it.

Each call travels on a socket of its own to a thread of its own, so no call queues behind another.
"""

import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

# A fixed size, since a buffered read would swallow the sockets that follow.
_GREETING_BYTES = 512


class ProcessDiedError(Exception):
    """The call got no answer. The next call starts a new process."""

    def __init__(self, exit_code: int | None = None) -> None:
        super().__init__(exit_code)
        # Below zero, the signal that ended it.
        self.exit_code = exit_code


class OverdueError(Exception):
    """The call took too long, so the process was ended. The next call starts a new one."""


class SideProcess:
    """A child process that any thread may call. It ends with its parent, however that ends."""

    def __init__(self, prepare: Callable[[], None], hidden: Sequence[str]) -> None:
        """Returns at once. The process runs `prepare` before any call."""
        self._prepare, self._hidden = prepare, hidden
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def call(self, function: Callable[..., T], *args: Any, limit_s: float | None = None) -> T:
        """Returns or raises what `function` does. Past `limit_s`, all running calls fail."""
        question = pickle.dumps((function, args))
        process = self._running()
        try:
            with self._connect() as line:
                line.settimeout(limit_s)
                line.sendall(question)
                value, failure = _receive(line)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            # Its sockets close a moment before it counts as ended.
            process.kill()
            exit_code = process.wait()
            if isinstance(error, TimeoutError):
                raise OverdueError from error
            raise ProcessDiedError(exit_code) from error
        if failure is not None:
            # Pickle would call the constructor, with arguments that it may not take.
            kind, arguments, attributes = failure
            raised = kind.__new__(kind, *arguments)
            vars(raised).update(attributes)
            raise raised
        return value

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _running(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if not self._closed and self._process.poll() is not None:
                self._stop()
                self._start()
            return self._process

    def _connect(self) -> socket.socket:
        ours, theirs = _socket_pair()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return ours

    def _start(self) -> None:
        self._control, theirs = _socket_pair()
        with theirs, _ctrl_c_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *self._hidden],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        self._stop = weakref.finalize(self, _end, self._process, self._control, os.getpid())
        self._control.sendall(pickle.dumps(self._prepare).ljust(_GREETING_BYTES))


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A child inherits this. Until it can ignore a Ctrl-C, one would print its traceback."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # Whatever default timeout the application has set.
    return pair


def _end(process: subprocess.Popen[bytes], control: socket.socket, parent_id: int) -> None:
    control.close()
    if os.getpid() == parent_id:  # And not a fork of the parent.
        process.kill()
        process.wait()


def _receive(line: socket.socket) -> Any:
    with line.makefile("rb") as stream:
        return pickle.load(stream)


def _answer(line: socket.socket) -> None:
    with line, suppress(OSError, EOFError, pickle.UnpicklingError):  # The caller has gone.
        function, args = _receive(line)
        try:
            outcome: tuple[Any, Any] = function(*args), None
        except Exception as error:
            outcome = None, (type(error), error.args, vars(error))
        line.sendall(pickle.dumps(outcome))


def _serve(hidden: Sequence[str]) -> None:
    # These reach the whole process group, and the parent may still have jobs to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    control = socket.socket(fileno=sys.stdin.fileno())
    gc.disable()
    # There is none if the parent has already ended.
    if greeting := control.recv(_GREETING_BYTES, socket.MSG_WAITALL):
        pickle.loads(greeting)()
    gc.freeze()
    gc.enable()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        line = socket.socket(fileno=descriptors[0])
        threading.Thread(target=_answer, args=(line,), daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1:])
