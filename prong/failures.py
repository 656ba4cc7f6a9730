"""What a caller is told of a failure."""

import logging
import traceback

from prong.engine.errors import RequestError

logger = logging.getLogger(__name__)


class InternalError(RequestError):
    """A bug in the worker: the job itself may be sound."""


def as_request_error(error: Exception) -> RequestError:
    """An error that is not the job's own goes to the log."""
    if isinstance(error, RequestError):
        return error
    # Its message is left out, since it may quote the prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    name = type(error).__name__
    logger.error("A job failed with %s:\n%s", name, frames)
    return InternalError("worker", f"an internal error ({name}); the worker's log says where")


def error_line(error: Exception) -> str:
    return " ".join(str(as_request_error(error)).split()).encode(errors="replace").decode()
