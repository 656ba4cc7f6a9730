"""What a route hands over: the native work, and how to word its choices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import orjson

from prong.engine.request import ChoiceDelta
from prong.jobs.job import Job
from prong.service.answer_limits import Wording
from prong.service.choices import Choice, native_rows

if TYPE_CHECKING:
    from prong.engine.search.prepared_request import PreparedRequest
    from prong.engine.text.tokenizer import Tokenizer

_ITEMS_AT_ONCE = 128

# What OpenAI has no place for stays on the choice, under its native name.
_NATIVE_KEYS = frozenset(
    {"stop_reason", "seed", "token_ids", "prompt_logprobs", "cumulative_logprob", "score"}
)


class Translation(ABC):
    """One call's wording. It is given native choices whose logprobs are still packed."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, tokenizer: Tokenizer, job: Job, requests: list[PreparedRequest]) -> None:
        self._tokenizer, self.job, self.requests = tokenizer, job, requests
        self.wording = Wording()

    def complete(self, delta: ChoiceDelta) -> ChoiceDelta:
        """May add to a delta, before a stream cuts it to size."""
        return delta

    def opening(self, index: int) -> dict[str, Any] | None:
        """The entry that goes before a choice's first, in a stream."""
        return None

    @abstractmethod
    def streamed(self, choice: Choice) -> dict[str, Any] | None:
        """A stream's entry, or None while its text is held back."""

    @abstractmethod
    def whole(self, choice: Choice) -> dict[str, Any]: ...

    def _extras(self, choice: Choice) -> dict[str, Any]:
        if _NATIVE_KEYS.isdisjoint(choice):
            return {}
        extras = {key: value for key, value in choice.items() if key in _NATIVE_KEYS}
        if rows := extras.get("prompt_logprobs"):
            extras["prompt_logprobs"] = json_list(native_rows(rows, self._tokenizer.token_text))
        return extras


def json_list(items: Iterable[Any]) -> orjson.Fragment:
    """A list as JSON text. Only a few of its items are ever objects at once."""
    rest = iter(items)
    parts: list[bytes] = []
    while some := list(islice(rest, _ITEMS_AT_ONCE)):
        parts += (b",", orjson.dumps(some)[1:-1])
    return orjson.Fragment(b"".join([b"[", *parts[1:], b"]"]))
