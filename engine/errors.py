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


class FieldError(RequestError):
    """A field is unknown, or has the wrong type or range. The problem repeats none of its value."""


class ContextTooLongError(RequestError):
    """The prompt does not fit the context. `size` is a count and its unit."""

    def __init__(self, field: str, size: str, context: int) -> None:
        # Clients shorten their history when they find a phrase that they know. LiteLLM looks for
        # the first; Anthropic's clients for the second; LangChain, in a stream, for the third.
        super().__init__(
            field,
            f"This model's maximum context length is {context} tokens. The prompt is too long: "
            f"with {size}, it exceeds the context window; shorten it, "
            "or set truncate_prompt_tokens",
        )


class InternalError(RequestError):
    """A fault in the worker: the job itself may be sound, and can be sent again."""


class EngineStoppedError(InternalError):
    """The engine was closed, has died or has stalled."""

    def __init__(self, problem: str) -> None:
        super().__init__("engine", problem)


class BrokenLogitsError(InternalError):
    """The model's own logits are not finite, so what it cached for the job is suspect too."""

    def __init__(self) -> None:
        problem = "the model's logits are not finite for this job; in float16, try DTYPE=bfloat16"
        super().__init__("worker", problem)


class PreparationInterruptedError(Exception):
    """A preparation's `Tick` ended it, which says nothing against the job."""


class StartupError(Exception):
    """The engine cannot start. The message is one line that says what to change."""


class UnknownFamilyError(StartupError):
    """The decoder does not know this kind of model. The fallback may still run it."""


def as_request_error(error: Exception) -> RequestError:
    """The error as a caller may see it. One that is not the job's own goes to the log."""
    if isinstance(error, RequestError):
        return error
    # Its message is left out, since it may quote the prompt.
    name = type(error).__name__
    log.error("A job failed with %s:\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
    return InternalError("worker", f"an internal error ({name}); the worker's log says where")


def error_line(error: Exception) -> str:
    return " ".join(str(as_request_error(error)).split()).encode(errors="replace").decode()
