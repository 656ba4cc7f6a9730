"""The native reply: the engine's deltas as lists of choices that are strict JSON."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, Any, Required, TypedDict

from prong.engine.logprobs import Logprobs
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
    # Lists of rows; in an outline, `Logprobs`.
    logprobs: Any
    prompt_logprobs: Any
    seed: int
    stop_reason: str | int
    cumulative_logprob: float
    score: float


# JSON has no -inf.
_IMPOSSIBLE = -9999.0
# Writing more than this, by `ChoiceDelta.size`, would hold up the other jobs' streams.
QUICK_BYTES = 300_000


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
        ids = self._return_token_ids and delta.token_ids
        return any((delta.text, delta.finish_reason, delta.logprobs, delta.prompt_logprobs, ids))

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


def native_rows(
    logprobs: Logprobs, token_text: Callable[[int], str]
) -> Iterator[dict[str, Any] | None]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        return {"token_id": token_id, "token": token_text(token_id), "logprob": finite(logprob)}

    for row in logprobs:
        yield None if row is None else entry(*row[:2]) | {"top": [*starmap(entry, row.top)]}


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
