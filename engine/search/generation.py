"""What sampling and beam search have in common: a group that plans draws and reads them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from ..logprobs import Logprobs
from ..plan import BeamMove, DrawPlan, DrawResult, SamplerConfig
from ..request import ChoiceDelta
from ..scheduling.sequence_group import Call, Sequence, SequenceGroup
from ..stats import Totals
from .prepared_request import PreparedRequest
from .sequence_output import SequenceOutput

NOTHING_SURVIVES = (
    "sampling_params",
    "no token is left to choose: the allowed ids, bad words, n-gram size, min_tokens and "
    "structured output rule out all of them between them",
)


class Generation(SequenceGroup, ABC):
    """One prompt's generation. Its methods raise RequestError to fail the call.

    Those that return an iterator do their work as it is read, and yield between sequences.
    """

    __slots__ = (
        "_introduced", "_prompt_logprobs", "_scoring_config", "deltas", "done", "ended", "request",
        "selects_on_host", "stream",
    )  # fmt: skip

    # The stepper's own kind of `Call`.
    call: Any

    def __init__(
        self,
        call: Call,
        request: PreparedRequest,
        stream: bool,
        sequences: list[Sequence],
        lockstep: bool,
    ) -> None:
        super().__init__(call, request.prompt, request.max_tokens, sequences, lockstep)
        self.request = request
        self.stream = stream
        self.done = False
        # What the stepper takes after `record` and `gather_news`.
        self.deltas: list[ChoiceDelta] = []
        self.ended: list[Sequence] = []
        # Whether the next step cannot be planned until this one has been read.
        self.selects_on_host = False

        self._prompt_logprobs: Logprobs | None = None
        self._introduced: set[int] = set()
        if (top := request.params.prompt_logprobs) is not None:
            self._prompt_logprobs = Logprobs.of_prompt(top)
            self._scoring_config = SamplerConfig(top_logprobs=top)
            self.unscored = range(len(self.prompt) - 1)

    def plan_scoring(self, positions: range, first_token: int, plan: DrawPlan) -> None:
        for token, position in enumerate(positions, first_token):
            plan.add_draw(self._scoring_config, token, 0, position + 1, self.prompt[position + 1])

    def record_scoring(self, positions: range, first_draw: int, result: DrawResult) -> None:
        assert self._prompt_logprobs is not None
        for draw in range(first_draw, first_draw + len(positions)):
            if draw in result.failures:
                raise result.failures[draw]
            top = result.top_logprobs[draw]
            self._prompt_logprobs.append(result.tokens[draw], result.logprobs[draw], top)
        self.settle()

    def forget_unread_draws(self) -> None:
        for sequence in self.waiting:
            sequence.drawn = len(sequence.output_ids)

    def forget_unread_scores(self) -> None:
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
        delta.index += self.request.first_index
        delta.cached_tokens = self.cached_tokens or 0
        self.deltas.append(delta)

    def plan_lane(self, sequence: Any, plan: DrawPlan) -> None:
        """Adds the draw of a drafter's passes, for a sequence that has a guesser."""

    def take_move(self) -> BeamMove | None:
        """What the device must do to its rows, after a `record` that selected on the host."""
        return None

    @abstractmethod
    def unsent(self) -> list[tuple[SequenceOutput, int]]:
        """The output that it holds back, and how many choices each part stands for."""

    @abstractmethod
    def gather_news(self) -> None:
        """In a stream: announces what has been recorded since it last did."""

    @abstractmethod
    def prepare_draws(self) -> Iterator[None]:
        """Works out the masks of the first draws. `record` does so for each later one."""

    @abstractmethod
    def plan_draws(self, ready: list[Any], plan: DrawPlan) -> list[Any]:
        """Adds its ready sequences' draws. Returns those that draw: some may have ended."""

    @abstractmethod
    def record(
        self, ready: list[Any], first_draw: int, result: DrawResult, totals: Totals
    ) -> Iterator[None]:
        """Takes in the tokens that were drawn, and counts them."""
