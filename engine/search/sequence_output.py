"""What one choice or beam has said, and whether it has ended."""

from dataclasses import dataclass

from ..constraints.constraint import Constraint
from ..logprobs import Logprobs
from ..request import ChoiceDelta, FinishReason
from ..text.detokenizer import Detokenizer
from .prepared_request import PreparedRequest

# Where no text can end a choice, its tokens are decoded this many at a time, or when it is read.
_TOKENS_AT_ONCE = 64


@dataclass(slots=True, eq=False, repr=False)
class SequenceOutput:
    """One choice's or beam's tokens, text and logprobs. `append` decides when it stops."""

    request: PreparedRequest
    tokens: list[int]
    logprobs: Logprobs | None
    detokenizer: Detokenizer
    constraint: Constraint | None
    _finishing_ids: frozenset[int]
    cumulative_logprob: float = 0.0
    _text: str = ""
    # How many tokens the detokenizer has had, and at how many `append` looks at it again.
    _decoded: int = 0
    _look_at: int = 0
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None

    @classmethod
    def start(cls, request: PreparedRequest, tokens: list[int]) -> "SequenceOutput":
        top = request.sampler_config.top_logprobs
        logprobs = None if request.params.logprobs is None else Logprobs(top)
        constraint = request.constraint and request.constraint.fork()
        detokenizer = request.detokenizer.fork()
        return cls(request, tokens, logprobs, detokenizer, constraint, request.filter.finishing_ids)

    def fork(self) -> "SequenceOutput":
        return SequenceOutput(
            self.request,
            self.tokens.copy(),
            None if self.logprobs is None else self.logprobs.copy(),
            self.detokenizer.fork(),
            self.constraint and self.constraint.fork(),
            self._finishing_ids,
            self.cumulative_logprob,
            self._text,
            self._decoded,
            self._look_at,
        )

    @property
    def text(self) -> str:
        self._decode(len(self.tokens))
        return self._text

    @property
    def decoded_chars(self) -> int:
        """The length of its text, but for the last few tokens'. Any thread may ask."""
        return len(self._text)

    def forget_sent(self) -> None:
        """Empties its text and logprobs, once a stream has sent them."""
        self._text = ""
        if self.logprobs is not None:
            self.logprobs.packed.clear()

    def append(self, token: int, logprob: float, top: bytes) -> None:
        self.tokens.append(token)
        self.cumulative_logprob += logprob
        if self.logprobs is not None:
            self.logprobs.append(token, logprob, top)
        if token in self._finishing_ids:
            self._end_on(token)
            return
        count = len(self.tokens)
        if count >= self._look_at and self._meets_stop(count):
            self.finish_reason, self.stop_reason = "stop", self.detokenizer.stop_reason
        elif self.constraint is not None and self._exhausts(self.constraint, token):
            self.end("stop")
        elif count >= self._look_at and count >= self.request.max_tokens:
            self.end("length")

    def _meets_stop(self, count: int) -> bool:
        if not self.detokenizer.has_stops:
            self._decode(count)
            self._look_at = min(count + _TOKENS_AT_ONCE, self.request.max_tokens)
            return False
        self._text += self.detokenizer.push(self.tokens[-1], count > self.request.params.min_tokens)
        self._decoded = count
        return self.detokenizer.stop_reason is not None

    def _decode(self, count: int) -> None:
        if count > self._decoded:
            self._text += self.detokenizer.push_all(self.tokens[self._decoded : count])
            self._decoded = count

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
        self._decode(len(self.tokens) - 1)
        self._decoded += 1
        if params.include_stop_str_in_output:
            self._text += self.detokenizer.push(token, False)
        self.end("stop")

    def end(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._text = self.text + self.detokenizer.flush()

    def delta(self, index: int, tokens_sent: int = 0, score: float | None = None) -> ChoiceDelta:
        """Its text and logprobs, and its tokens past `tokens_sent`. A ranked choice has a score."""
        delta = ChoiceDelta(index, self.text, self.tokens[tokens_sent:], len(self.tokens))
        if self.logprobs is not None:
            delta.logprobs = self.logprobs.copy()
        if self.finish_reason is not None:
            delta.finish_reason, delta.stop_reason = self.finish_reason, self.stop_reason
            if self.logprobs is not None or score is not None:
                delta.cumulative_logprob, delta.score = self.cumulative_logprob, score
        return delta

    def score(self, total: float) -> float:
        return float(total / max(len(self.tokens), 1) ** self.request.params.length_penalty)
