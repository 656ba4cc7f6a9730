"""What a route hands over: the native work, and how to word its choices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from prong.choices import Choice
from prong.job import Job

if TYPE_CHECKING:
    from prong.engine.search.request import Request

# What OpenAI has no place for stays on the choice, under its native name.
_NATIVE_KEYS = frozenset(
    {"stop_reason", "seed", "token_ids", "prompt_logprobs", "cumulative_logprob", "score"}
)


class Translation(ABC):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    # The least that a logprob takes here, as a share of its native size.
    LEAST_SHARE: ClassVar[float] = 1.0

    job: Job
    # One for each prompt.
    requests: list[Request]

    def complete(self, choices: list[Choice]) -> None:
        """May add to the native entries, before a stream cuts them to size."""
        return

    def opening(self, index: int) -> dict[str, Any] | None:
        """The entry that goes before a choice's first, in a stream."""
        return None

    @abstractmethod
    def streamed(self, choice: Choice) -> dict[str, Any] | None:
        """A stream's entry, or None while its text is held back."""

    @abstractmethod
    def whole(self, choice: Choice) -> dict[str, Any]: ...


def native_extras(choice: Choice) -> dict[str, Any]:
    if _NATIVE_KEYS.isdisjoint(choice):
        return {}
    return {key: value for key, value in choice.items() if key in _NATIVE_KEYS}
