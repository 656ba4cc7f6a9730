"""What sampling and beam search have in common: a group that plans draws and reads them."""

from abc import ABC, abstractmethod

from prong.engine.plan import BeamMove, DrawPlan, DrawResult, Rule
from prong.engine.request import ChoiceDelta, TokenLogprob
from prong.engine.scheduling.group import Group, Sequence
from prong.engine.scheduling.spans import Ready
from prong.engine.search.request import Request

NOTHING_SURVIVES = (
    "sampling_params",
    "no token is left to choose: the allowed ids, bad words, n-gram size, min_tokens and "
    "structured output rule out all of them between them",
)


class Search(Group, ABC):
    """Its methods raise RequestError to fail the job."""

    def __init__(
        self, request: Request, stream: bool, sequences: list[Sequence], lockstep: bool
    ) -> None:
        super().__init__(request.prompt, request.max_tokens, sequences, lockstep)
        self.request = request
        self.stream = stream
        self.done = False
        # What the engine's loop takes after each `record`.
        self.news: list[ChoiceDelta] = []
        self.ended: list[Sequence] = []
        self.move: BeamMove | None = None
        # Whether the next step cannot be planned until this one has been read.
        self.selects_on_host = False

        self._prompt_logprobs: list[TokenLogprob | None] | None = None
        self._introduced: set[int] = set()
        if (top := request.params.prompt_logprobs) is not None:
            self._prompt_logprobs = [None]
            self._scoring_rule = Rule(top_logprobs=top)
            self.unscored = range(len(self.prompt) - 1)

    def plan_scoring(self, positions: range, first_token: int, plan: DrawPlan) -> None:
        for token, position in enumerate(positions, first_token):
            plan.draws += (token, 0, position + 1, self.prompt[position + 1], 0)
        plan.rules += [self._scoring_rule] * len(positions)

    def record_scoring(self, positions: range, first_draw: int, result: DrawResult) -> None:
        assert self._prompt_logprobs is not None
        for draw in range(first_draw, first_draw + len(positions)):
            if draw in result.failures:
                raise result.failures[draw]
            top = result.top_logprobs.get(draw, ())
            logprob = TokenLogprob(result.tokens[draw], result.logprobs[draw], top)
            self._prompt_logprobs.append(logprob)
        self.settle()

    def forget_unread_draws(self) -> None:
        for sequence in self.waiting:
            sequence.drawn = len(sequence.output)
        if self._prompt_logprobs is not None:
            self.unscored = range(len(self._prompt_logprobs) - 1, len(self.prompt) - 1)

    @property
    def is_scored(self) -> bool:
        return self._prompt_logprobs is None or len(self._prompt_logprobs) == len(self.prompt)

    def settle(self) -> None:
        """Ends the job if it needs no draw of its own."""

    def announce(self, delta: ChoiceDelta) -> None:
        if self._prompt_logprobs is not None and delta.index not in self._introduced:
            self._introduced.add(delta.index)
            delta.prompt_logprobs = self._prompt_logprobs
        self.news.append(delta)

    @abstractmethod
    def plan_draws(self, ready: list[Ready], plan: DrawPlan) -> list[Ready]:
        """Returns those that draw: some may have ended since the step was planned."""

    @abstractmethod
    def record(self, ready: list[Ready], first_draw: int, result: DrawResult) -> int:
        """Returns the number of tokens that it kept."""
