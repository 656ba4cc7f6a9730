"""The failures that Prong reports in words, with no traceback."""

import logging
import traceback

log = logging.getLogger(__name__)


class RequestError(Exception):
    """One job cannot be answered. The message goes to its caller, so it holds no prompt text."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class EngineStoppedError(RequestError):
    """The engine was closed or has died: the job itself may be sound."""

    def __init__(self, problem: str) -> None:
        super().__init__("engine", problem)


class StartupError(Exception):
    """The engine cannot start. The message is one line that says what to change."""


def internal_error(error: Exception) -> RequestError:
    """Logs a fault of our own that one job met, without its message, which may quote the job."""
    kind = type(error).__name__
    log.error("A job failed with %s:\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
    return RequestError("worker", f"an internal error ({kind}); the worker's log says where")
