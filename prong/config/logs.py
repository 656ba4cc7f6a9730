"""The process's log, which holds no prompt, answer or key."""

import logging
import traceback


class _Formatter(logging.Formatter):
    """Writes an exception as its type and its frames.

    Its message may quote what it was given: aiohttp's quotes a malformed request, with its key.
    """

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        kind, _, frames = record.exc_info or (None, None, None)
        if kind is not None:
            # asyncio's further lines are the reprs of a task, its error and its arguments.
            summary = message.partition("\n")[0]
            message = f"{summary}: {kind.__name__}\n{''.join(traceback.format_tb(frames))}".rstrip()
        return f"{self.formatTime(record)} {record.levelname} {record.name}: {message}"


def configure_logging() -> None:
    """Sends Prong's log, and every library's, to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("prong").setLevel(logging.INFO)
