"""What one choice or beam has said, and whether it has ended."""

from dataclasses import dataclass

from ..constraints.constraint import Constraint
from ..logprobs import Logprobs
from ..request import ChoiceDelta, FinishReason
from ..text.detokenizer import Detokenizer
from .prepared_request import PreparedRequest


@dataclass(slots=True, eq=False, repr=False)
class SequenceOutput:
    """One choice's or beam's tokens, text and logprobs. `append` decides when it stops."""

    request: PreparedRequest
    tokens: list[int]
    # A stream of sampled choices empties these two as it sends them.
    text: str
    logprobs: Logprobs | None
    detokenizer: Detokenizer
    constraint: Constraint | None
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None

    @classmethod
    def start(cls, request: PreparedRequest, tokens: list[int]) -> "SequenceOutput":
        top = request.sampler_config.top_logprobs
        logprobs = None if request.params.logprobs is None else Logprobs(top)
        constraint = request.constraint and request.constraint.fork()
        return cls(request, tokens, "", logprobs, request.detokenizer.fork(), constraint)

    def fork(self) -> "SequenceOutput":
        return SequenceOutput(
            self.request,
            self.tokens.copy(),
            self.text,
            None if self.logprobs is None else self.logprobs[:],
            self.detokenizer.fork(),
            self.constraint and self.constraint.fork(),
            self.cumulative_logprob,
        )

    def append(self, token: int, logprob: float, top: bytes) -> None:
        request, tokens = self.request, self.tokens
        tokens.append(token)
        self.cumulative_logprob += logprob
        if self.logprobs is not None:
            self.logprobs.append(token, logprob, top)
        if token in request.filter.finishing_ids:
            self._end_on(token)
            return
        self.text += self.detokenizer.push(token, len(tokens) > request.params.min_tokens)
        if self.detokenizer.stop_reason is not None:
            self.finish_reason, self.stop_reason = "stop", self.detokenizer.stop_reason
        elif self.constraint is not None and self._exhausts(self.constraint, token):
            self.end("stop")
        elif len(tokens) >= request.max_tokens:
            self.end("length")

    def _exhausts(self, constraint: Constraint, token: int) -> bool:
        """Whether a model that has no EOS to draw has said all that its grammar allows."""
        constraint.advance(token)
        if self.request.filter.eos_ids:
            return False
        return constraint.is_complete() and not constraint.allowed().any()

    def _end_on(self, token: int) -> None:
        params, ids = self.request.params, self.request.filter
        if token in ids.stop_ids and (params.ignore_eos or token not in ids.eos_ids):
            self.stop_reason = token
        if params.include_stop_str_in_output:
            self.text += self.detokenizer.push(token, False)
        self.end("stop")

    def end(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self.text += self.detokenizer.flush()

    def delta(self, index: int, tokens_sent: int = 0, score: float | None = None) -> ChoiceDelta:
        """Its text and logprobs, and its tokens past `tokens_sent`. A ranked choice has a score."""
        delta = ChoiceDelta(index, self.text, self.tokens[tokens_sent:], len(self.tokens))
        if self.logprobs is not None:
            delta.logprobs = self.logprobs[:]
        if self.finish_reason is not None:
            delta.finish_reason, delta.stop_reason = self.finish_reason, self.stop_reason
            if self.logprobs is not None or score is not None:
                delta.cumulative_logprob, delta.score = self.cumulative_logprob, score
        return delta

    def score(self, total: float) -> float:
        return float(total / max(len(self.tokens), 1) ** self.request.params.length_penalty)
