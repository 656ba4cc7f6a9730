"""What the engine asks of a structured output while a choice is generated."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from ..errors import RequestError
from ..request import STRUCTURE_FIELD as FIELD
from ..token_mask import TokenMask
from .limits import MAX_GRAMMAR_CHARS

# Between two JSON tokens.
MAX_WHITESPACE = 16


class UnsatisfiableError(RequestError):
    """No value fits a schema."""


class Constraint(Protocol):
    """One choice's place in a structure. `advance` and `allowed` may raise RequestError."""

    def fork(self) -> "Constraint": ...

    def trial(self) -> "Constraint":
        """A fork for tokens that may be wrong. Nothing that it does can fail the job later."""

    def advance(self, token_id: int) -> None:
        """Takes a token that `allowed` holds."""

    def allowed(self) -> TokenMask:
        """The tokens that can come next, never an EOS. All zeros: nothing more can."""

    def is_complete(self) -> bool:
        """Whether the text so far is a whole answer."""


class CompiledStructure(Protocol):
    """A compiled grammar or list of options, shared by every job that names it."""

    estimated_bytes: int

    def start(self, field: str) -> Constraint:
        """A constraint at the start of its text, whose errors name `field`."""


def structure_error(problem: str) -> RequestError:
    return RequestError(FIELD, problem)


@contextmanager
def blamed_on(field: str, tool: str | None = None) -> Iterator[None]:
    """Makes a `structure_error` name what the caller sent."""
    try:
        yield
    except RequestError as error:
        if error.field != FIELD:
            raise
        where = "" if tool is None else f"in the parameters of {tool}, "
        raise RequestError(field, where + error.problem) from None


def check_length(name: str, spec: str) -> None:
    if len(spec) > MAX_GRAMMAR_CHARS:
        raise structure_error(
            f"the {name} has {len(spec)} characters, and the limit is {MAX_GRAMMAR_CHARS}; "
            "send a smaller one"
        )
