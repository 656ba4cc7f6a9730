"""The native reply: the engine's deltas as lists of choices that are strict JSON."""

from __future__ import annotations

import asyncio
import math
from typing import TYPE_CHECKING, Any

from prong.engine.request import ChoiceDelta, TokenLogprob

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.search.request import Request
    from prong.job import Job

Choice = dict[str, Any]

# JSON has no -inf.
_IMPOSSIBLE = -9999.0
# More rows of logprobs than this would hold up the other jobs' streams.
_QUICK_ROWS = 256


class ChoiceWriter:
    def __init__(self, engine: Engine, job: Job, request: Request) -> None:
        self._input_tokens = len(request.prompt)
        self._seed = request.seed
        self._return_token_ids = job.return_token_ids
        self._token_text = engine.tokenizer.token_text

    def write(self, deltas: list[ChoiceDelta]) -> list[Choice]:
        """Empty where the deltas hold nothing that the caller asked for."""
        return [self._choice(delta) for delta in deltas if self._has_news(delta)]

    async def write_async(self, deltas: list[ChoiceDelta]) -> list[Choice]:
        rows = sum(len(d.logprobs or ()) + len(d.prompt_logprobs or ()) for d in deltas)
        if rows <= _QUICK_ROWS:
            return self.write(deltas)
        return await asyncio.to_thread(self.write, deltas)

    def _has_news(self, delta: ChoiceDelta) -> bool:
        return bool(
            delta.text
            or delta.finish_reason
            or delta.logprobs
            or delta.prompt_logprobs
            or (self._return_token_ids and delta.token_ids)
        )

    def _choice(self, delta: ChoiceDelta) -> Choice:
        choice: Choice = {
            "index": delta.index,
            "text": delta.text,
            "finish_reason": delta.finish_reason,
            "usage": {"input": self._input_tokens, "output": delta.output_tokens},
        }
        if self._return_token_ids:
            choice["token_ids"] = delta.token_ids
        if delta.logprobs is not None:
            choice["logprobs"] = [self._row(row) for row in delta.logprobs]
        if delta.prompt_logprobs is not None:
            choice["prompt_logprobs"] = [row and self._row(row) for row in delta.prompt_logprobs]
        if delta.finish_reason is None:
            return choice
        choice["seed"] = self._seed
        if delta.stop_reason is not None:
            choice["stop_reason"] = delta.stop_reason
        if delta.cumulative_logprob is not None:
            choice["cumulative_logprob"] = _finite(delta.cumulative_logprob)
        if delta.score is not None:
            choice["score"] = _finite(delta.score)
        return choice

    def _row(self, row: TokenLogprob) -> dict[str, Any]:
        written = self._token(row.token_id, row.logprob)
        written["top"] = [self._token(token_id, logprob) for token_id, logprob in row.top]
        return written

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        text = self._token_text(token_id)
        return {"token_id": token_id, "token": text, "logprob": _finite(logprob)}


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
