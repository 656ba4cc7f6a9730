"""The native reply: the engine's deltas as lists of choices that are strict JSON."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Required, TypedDict, TypeVar

from prong.engine.logprobs import ABSENT, Logprobs
from prong.engine.request import ChoiceDelta

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.search.prepared_request import PreparedRequest
    from prong.jobs.job import Job


class Choice(TypedDict, total=False):
    """A choice, or what is new in one. docs/jobs.md says when it has each key."""

    index: Required[int]
    text: Required[str]
    finish_reason: Required[str | None]
    usage: Required[dict[str, int]]
    token_ids: list[int]
    # Only in an API's outline.
    prompt_token_ids: list[int]
    # Lists of rows; in an outline, `Logprobs`.
    logprobs: Any
    prompt_logprobs: Any
    seed: int
    stop_reason: str | int
    cumulative_logprob: float
    score: float
    # Only `LLM.generate` gives these.
    message: dict[str, Any]
    parsed: Any


# JSON has no -inf.
_IMPOSSIBLE = -9999.0
# Writing more than this, by `ChoiceDelta.size`, would hold up the other jobs' streams.
QUICK_BYTES = 300_000

_Entry = TypeVar("_Entry")


class ChoiceWriter:
    """Turns one job's deltas into native choices."""

    def __init__(self, engine: Engine, job: Job, requests: Sequence[PreparedRequest]) -> None:
        self._requests, self._n = requests, job.params.n
        self._return_token_ids = job.return_token_ids
        self._token_text = engine.tokenizer.token_text

    def write(self, deltas: list[ChoiceDelta]) -> list[Choice]:
        """A choice for each delta that holds something that the caller asked for."""
        choices = self.outlines(deltas)
        for choice in choices:
            for key in ("logprobs", "prompt_logprobs"):
                if key in choice:
                    choice[key] = [*native_rows(choice[key], self._token_text)]
        return choices

    async def write_async(self, deltas: list[ChoiceDelta]) -> list[Choice]:
        if sum(delta.size for delta in deltas) <= QUICK_BYTES:
            return self.write(deltas)
        return await asyncio.to_thread(self.write, deltas)

    def outlines(self, deltas: list[ChoiceDelta]) -> list[Choice]:
        """As `write`, but with the logprobs still packed."""
        return [self._choice(delta) for delta in deltas if self._says_anything(delta)]

    def _says_anything(self, delta: ChoiceDelta) -> bool:
        ids = self._return_token_ids and (delta.token_ids or delta.prompt_token_ids)
        return bool(
            delta.text or delta.finish_reason or delta.logprobs or delta.prompt_logprobs or ids
        )

    def _choice(self, delta: ChoiceDelta) -> Choice:
        request = self._requests[delta.index // self._n]
        choice: Choice = {
            "index": delta.index,
            "text": delta.text,
            "finish_reason": delta.finish_reason,
            "usage": {"input": len(request.prompt), "output": delta.output_tokens},
        }
        if self._return_token_ids:
            choice["token_ids"] = delta.token_ids
            if delta.prompt_token_ids is not None:
                choice["prompt_token_ids"] = delta.prompt_token_ids
        if delta.logprobs is not None:
            choice["logprobs"] = delta.logprobs
        if delta.prompt_logprobs is not None:
            choice["prompt_logprobs"] = delta.prompt_logprobs
        if delta.finish_reason is None:
            return choice
        choice["seed"] = request.seed
        if delta.stop_reason is not None:
            choice["stop_reason"] = delta.stop_reason
        if delta.cumulative_logprob is not None:
            choice["cumulative_logprob"] = finite(delta.cumulative_logprob)
        if delta.score is not None:
            choice["score"] = finite(delta.score)
        return choice


def worded_rows(
    logprobs: Logprobs, word: Callable[[list[int], list[float]], list[_Entry]]
) -> Iterator[tuple[_Entry, list[_Entry]] | None]:
    """Each row's own entry and its alternatives. `word` makes many entries at once, of their ids
    and finite logprobs."""
    width = 1 + logprobs.alternatives
    for ids, values in logprobs.columns():
        if not math.isfinite(sum(values)):
            values = [*map(finite, values)]
        if ABSENT not in ids:
            entries = word(ids, values)
            for at in range(0, len(ids), width):
                yield entries[at], entries[at + 1 : at + width]
            continue
        for at in range(0, len(ids), width):
            # Those that are absent come last.
            end = at + width - ids[at : at + width].count(ABSENT)
            entries = word(ids[at:end], values[at:end])
            yield (entries[0], entries[1:]) if entries else None


def native_rows(
    logprobs: Logprobs, token_text: Callable[[int], str]
) -> Iterator[dict[str, Any] | None]:
    def word(ids: list[int], values: list[float]) -> list[dict[str, Any]]:
        return [
            {"token_id": token_id, "token": text, "logprob": value}
            for token_id, text, value in zip(ids, map(token_text, ids), values, strict=True)
        ]

    for row in worded_rows(logprobs, word):
        if row is not None:
            row[0]["top"] = row[1]
        yield row[0] if row else None


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
