"""What the engine asks of a structured output while a choice is generated."""

from typing import Protocol

from prong.engine.errors import RequestError
from prong.engine.token_mask import TokenMask

FIELD = "structured_outputs"


class Constraint(Protocol):
    """One choice's place in a structure. `advance` and `allowed` may raise RequestError."""

    def fork(self) -> "Constraint": ...

    def advance(self, token_id: int) -> None:
        """Takes a token that `allowed` holds."""

    def allowed(self) -> TokenMask:
        """The tokens that can come next, never an EOS. All zeros: nothing more can."""

    def is_complete(self) -> bool:
        """Whether the text so far is a whole answer."""


class CompiledStructure(Protocol):
    """Shared by every job that names the same structure."""

    estimated_bytes: int

    def start(self) -> Constraint: ...


def structure_error(problem: str) -> RequestError:
    return RequestError(FIELD, problem)
