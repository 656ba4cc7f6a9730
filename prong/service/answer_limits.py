"""How large an answer that is not streamed may grow: before it runs, as it runs, and at its end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from prong.engine.errors import RequestError
from prong.engine.request import ChoiceDelta, OutputLimit
from prong.jobs import limits
from prong.jobs.job import Job
from prong.service import payload
from prong.service.transport import Transport

if TYPE_CHECKING:
    from prong.engine.search.prepared_request import PreparedRequest

_LEAST_ID_BYTES = len("0,")
_LEAST_LOGPROB_BYTES = len('{"token_id":0,"token":"","logprob":0.0},')
# Towards the limit on what is held. A logprob that may never be written takes far less.
TOKEN_BYTES, LOGPROB_BYTES, _CANDIDATE_LOGPROB_BYTES = 20, 80, 4


class Wording(NamedTuple):
    """How an interface's answer differs in size from the native one."""

    # The least that a logprob takes, as a share of its native size.
    logprob_share: float = 1.0
    # What it adds to the choices' text, over all of them.
    added_chars: int = 0


class _Measure(NamedTuple):
    """A limit, and what a token and a logprob count towards it. A character counts for one."""

    most_bytes: float
    token_bytes: float
    logprob_bytes: float
    problem: str


class AnswerLimits:
    """One job's size limits. Making it raises RequestError if the answer must pass one."""

    def __init__(
        self, job: Job, requests: Sequence[PreparedRequest], transport: Transport, wording: Wording
    ) -> None:
        params = self._params = job.params
        self._added_chars = wording.added_chars
        held = _Measure(
            limits.MAX_HELD_BYTES,
            TOKEN_BYTES,
            LOGPROB_BYTES,
            payload.too_large("the output held back would pass the limit", limits.MAX_HELD_BYTES),
        )
        posted = _Measure(
            payload.result_room(),
            job.return_token_ids * _LEAST_ID_BYTES,
            wording.logprob_share * _LEAST_LOGPROB_BYTES,
            payload.result_problem(),
        )
        self._measures = (
            [] if job.stream else [posted] * transport.limited + [held] * transport.is_shared
        )

        choices = 1 if params.use_beam_search else params.n
        prompt_rows = choices * sum(len(request.prompt) - 1 for request in requests)
        tokens = choices * sum(self._certain_tokens(request.max_tokens) for request in requests)
        self._check(tokens, prompt_rows, 0)
        # With candidates, the engine cannot tell which tokens the answer will have.
        if params.use_beam_search or (params.best_of or 1) > 1:
            running = [held._replace(logprob_bytes=_CANDIDATE_LOGPROB_BYTES)] * transport.is_shared
        else:
            running = self._measures
        self.while_running = [
            OutputLimit(each.most_bytes, self._bytes(each, 1, 0), each.problem) for each in running
        ]

    def check(self, deltas: list[ChoiceDelta]) -> None:
        """Refuses a whole answer that is too large, before it is written."""
        if self._measures:
            tokens = sum(len(delta.token_ids) for delta in deltas)
            rows = sum(len(delta.prompt_logprobs) - 1 for delta in deltas if delta.prompt_logprobs)
            self._check(tokens, rows, sum(len(delta.text) for delta in deltas))

    def _check(self, tokens: int, prompt_rows: int, chars: int) -> None:
        for each in self._measures:
            if self._bytes(each, tokens, prompt_rows) + chars + self._added_chars > each.most_bytes:
                raise RequestError("output", each.problem)

    def _bytes(self, measure: _Measure, tokens: int, prompt_rows: int) -> float:
        params = self._params
        rows = ((tokens, params.logprobs), (prompt_rows, params.prompt_logprobs))
        logprobs = sum(count * (1 + top) for count, top in rows if top is not None)
        return tokens * measure.token_bytes + logprobs * measure.logprob_bytes

    def _certain_tokens(self, max_tokens: int) -> int:
        """How many a choice has, whatever the model says."""
        params = self._params
        if params.structure:
            return 0
        may_stop = params.stop or params.content_stops or params.stop_token_ids
        return (
            max_tokens if params.ignore_eos and not may_stop else min(params.min_tokens, max_tokens)
        )
