"""Each job's line in the log: how it ended, its times and its tokens, and none of its text."""

import logging
import re
import secrets
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self

from prong.engine.errors import ContextTooLongError, FieldError, InternalError, RequestError
from prong.engine.request import ChoiceDelta
from prong.jobs.unknown_fields import loggable_name
from prong.service.token_usage import TokenUsage

if TYPE_CHECKING:
    from prong.engine.search.prepared_request import PreparedRequest

logger = logging.getLogger("prong.job")
# A program that uses `LLM` and has set up no logging gets the error itself, and needs no line.
logger.addHandler(logging.NullHandler())

# Takes a level of `logging`, a job's id and its line.
WriteLine = Callable[[int, str, str], None]

# These are worded from numbers and Prong's own text alone.
_SAFE_ERRORS = (FieldError, ContextTooLongError, InternalError)
# The log of the job that this task is reading or preparing.
_UNSTARTED: ContextVar["JobLog | None"] = ContextVar("unstarted_job", default=None)


def _to_logger(level: int, job_id: str, line: str) -> None:
    logger.log(level, "%s | %s", job_id, line)


class JobLog:
    """Follows one job, and writes its line when the `with` block on it ends.

    An interface opens it as a job arrives. The layers below find it with `unstarted`, so that
    no route has to pass it on.
    """

    def __init__(self, job_id: str | None = None, write: WriteLine = _to_logger) -> None:
        # What an API's reply has in its id. A job with no id of its own is logged under it.
        self.reply_id = secrets.token_hex(12)
        self.route: str | None = None
        self._id, self._write = job_id or self.reply_id, write
        self._began = time.monotonic()
        self._times: dict[str, float] = {}
        self._usage: TokenUsage | None = None
        self._is_open = self._awaits_chunk = self._is_stopped = False
        self._failure: tuple[int, str] | None = None

    @classmethod
    def unstarted(cls) -> "JobLog":
        """The open log of this task's job, until that job is submitted. Otherwise a new one."""
        log = _UNSTARTED.get()
        return log if log and log._is_open and log._usage is None else cls()

    def unless_open(self) -> AbstractContextManager[Self]:
        """A block that opens the log and ends it, if no outer one does."""
        return nullcontext(self) if self._is_open else self

    def __enter__(self) -> Self:
        self._is_open = True
        # Never reset, since a generator may be closed from another task.
        _UNSTARTED.set(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self._is_open = False
        if isinstance(error, Exception):
            self.fail(error)
        elif error is not None:
            self.stop()
        self._write(self._failure[0] if self._failure else logging.INFO, self._id, self._line())

    def submit(self, requests: "Sequence[PreparedRequest]", is_streamed: bool) -> None:
        self._usage, self._awaits_chunk = TokenUsage(requests), is_streamed
        self._times["prepared"] = time.monotonic() - self._began

    def count(self, deltas: list[ChoiceDelta]) -> None:
        assert self._usage is not None
        if self._awaits_chunk:
            self._times["first_chunk"], self._awaits_chunk = time.monotonic() - self._began, False
        for delta in deltas:
            self._usage.add(delta)

    def stop(self) -> None:
        """Notes that the job was cancelled, or that its caller left."""
        self._is_stopped = True

    def fail(self, error: Exception) -> None:
        """Notes the job's first error."""
        is_callers = isinstance(error, RequestError) and not isinstance(error, InternalError)
        level = logging.WARNING if is_callers else logging.ERROR
        self._failure = self._failure or (level, _loggable(error))

    def _line(self) -> str:
        parts = ["Failed." if self._failure else "Stopped." if self._is_stopped else "Finished."]
        if self.route:
            parts.append(f"route={self.route}")
        times = {"total": time.monotonic() - self._began} | self._times
        parts += (f"{name}={seconds:.3f}s" for name, seconds in times.items())
        if usage := self._usage:
            parts.append(f"prompt_tokens={usage.prompt}")
            # An answer that is held back tells nothing until it is whole.
            if usage.output or parts[0] == "Finished.":
                parts += (f"cached_tokens={usage.cached}", f"output_tokens={usage.output}")
        if self._failure:
            parts.append(f"error={self._failure[1]}")
        return " ".join(parts)


def _loggable(error: Exception) -> str:
    """An error's field and problem. A problem that could quote the job gives way to its source."""
    frames = [*traceback.walk_tb(error.__traceback__)]
    cause = type(error).__name__
    if frames:
        frame, line = frames[-1]
        cause += f" from {'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{line}"
    if not isinstance(error, RequestError):
        return cause
    # Words that the source spells out in full cannot be the user's.
    is_literal = any(error.problem in frame.f_code.co_consts for frame, _ in frames[-1:])
    # A path's later steps may be the caller's own keys.
    field = loggable_name(re.split(r"[.\[]", error.field)[0])
    return f"{field}: {error.problem if is_literal or isinstance(error, _SAFE_ERRORS) else cause}"
