"""n independent choices, or the best n of more."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import cast

from ..errors import BrokenLogitsError, RequestError
from ..plan import FREE, DrawPlan, DrawResult, Hook
from ..scheduling.sequence_group import Call, Guesser, Sequence
from ..stats import Totals
from ..token_mask import TokenMask
from .generation import NOTHING_SURVIVES, Generation
from .prepared_request import HostCost, PreparedRequest
from .sequence_output import SequenceOutput


def noise_key(seed: int, index: int) -> int:
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@dataclass(slots=True, eq=False, repr=False)
class _Choice(Sequence):
    """A sampled sequence. `output` and `key` are made when it begins."""

    has_begun: bool = False
    output: SequenceOutput = field(init=False)
    key: int = 0
    hook: Hook | None = None
    tokens_sent: int = 0
    # Of its next draw, unless that is quick to work out.
    mask: TokenMask | None = None
    # The length of `checked`, before a mask cut it short.
    proposed: int = 0


class ParallelSampling(Generation):
    """One prompt's sampled or greedy choices, each an independent sequence on the shared stem."""

    __slots__ = (
        "_choices", "_config", "_copies", "_is_free", "_make_guesser", "_masks_ahead", "_ranked",
        "_unfinished",
    )  # fmt: skip

    def __init__(
        self,
        call: Call,
        request: PreparedRequest,
        stream: bool,
        make_guesser: Callable[[list[int]], Guesser] | None,
    ) -> None:
        params = request.params
        self._ranked = params.best_of is not None or params.use_beam_search
        # Where all choices must be equal, one sequence stands for them. Beams come here only
        # when they have no room to grow, and equal beams count once.
        alike = not request.max_tokens or not (
            request.sampler_config.temperature or request.make_hook
        )
        self._copies = params.n if alike and not params.use_beam_search else 1
        choices = [_Choice(index) for index in range(1 if alike else request.width)]
        # The best of one is known from the start, and clients send that as a default.
        waits_for_all = self._ranked and request.width > 1
        super().__init__(call, request, stream and not waits_for_all, [*choices], lockstep=False)
        self._config, self._unfinished = request.sampler_config, len(choices)
        # Whether its draws have neither masks nor hooks.
        self._is_free = request.filter.is_open and not request.make_hook
        # Those that have begun, but for a stream's that have ended.
        self._choices: dict[int, _Choice] = {}
        self._masks_ahead = request.host_cost is not HostCost.SLIGHT
        # A rejected draft would spoil a processor's state, and a long mask cannot be cut short.
        can_draft = not request.make_hook and request.host_cost is not HostCost.UNBOUNDED
        self._make_guesser = make_guesser if can_draft else None

    def _begin(self, choice: _Choice) -> None:
        request = self.request
        choice.output = SequenceOutput.start(request, choice.output_ids)
        choice.key = noise_key(request.seed, choice.index)
        choice.hook = request.make_hook() if request.make_hook else None
        if self._make_guesser is not None:
            choice.guesser = self._make_guesser(self.prompt)
        choice.has_begun, self._choices[choice.index] = True, choice

    def unsent(self) -> list[tuple[SequenceOutput, int]]:
        choices = () if self.stream else list(self._choices.values())
        return [(choice.output, self._copies) for choice in choices]

    def prepare_draws(self) -> Iterator[None]:
        self.settle()
        if not (self._masks_ahead and self.max_tokens):
            return
        first, *others = cast(list[_Choice], [*self.waiting])
        self._begin(first)
        first.mask = self.request.filter.allowed([], first.output.constraint)
        for choice in others:
            yield
            self._begin(choice)
            choice.mask = first.mask

    def plan_draws(self, ready: list[_Choice], plan: DrawPlan) -> list[_Choice]:
        drawing = []
        for choice in ready:
            known = len(choice.output_ids)
            # The last step's draft may have taken it past all that this step computed.
            if choice.finished or choice.drawn == known:
                continue
            drawing.append(choice)
            if not choice.has_begun:
                self._begin(choice)
            choice.proposed, choice.checked_for = len(choice.draft), choice.drafted_by
            if not self._is_free:
                self._restrict(choice, plan)
            hidden, length = choice.hidden, self.last_position + known + 1
            plan.add_draw(self._config, hidden, choice.row, length, FREE, choice.key)
            choice.checked = choice.draft
            if choice.draft:
                for at in range(1, len(choice.draft) + 1):
                    plan.add_draw(
                        self._config, hidden + at, choice.row, length + at, FREE, choice.key
                    )
        return drawing

    def plan_lane(self, choice: _Choice, plan: DrawPlan) -> None:
        token_filter = self.request.filter
        if (mask := token_filter.fixed_mask(choice.drawn)) is not None:
            plan.masks[len(plan.configs)] = mask
        # The same noise, so the drafter draws what the model will wherever their logits are close.
        plan.add_draw(self._config, 0, choice.row, 0, FREE, choice.key)

    def _restrict(self, choice: _Choice, plan: DrawPlan) -> None:
        """Adds the masks and the hook of the draws that the choice is about to add."""
        first, output_ids, token_filter = len(plan.configs), choice.output_ids, self.request.filter
        mask = choice.mask if self._masks_ahead else token_filter.allowed(output_ids, None)
        if mask is not None:
            plan.masks[first] = mask
        if choice.hook is not None:
            plan.hooks[first] = (choice.hook, self.prompt + output_ids)
        if choice.draft:
            masks = token_filter.along(output_ids, choice.draft, mask, choice.output.constraint)
            choice.draft = choice.draft[: len(masks)]
            plan.masks |= {at: each for at, each in enumerate(masks, first + 1) if each is not None}

    def record(
        self, ready: list[_Choice], first_draw: int, result: DrawResult, totals: Totals
    ) -> Iterator[None]:
        next_draw = first_draw
        for choice in ready:
            if self._masks_ahead and next_draw > first_draw:
                yield
            output, draft, draw = choice.output, choice.checked, next_draw
            next_draw += len(draft) + 1
            accepted = 0
            while True:
                if (token := result.tokens[draw]) < 0:
                    self._miss_draw(result.failures.get(draw))
                    break
                output.append(token, result.logprobs[draw], result.top_logprobs[draw])
                draw += 1
                # The next draw saw the draft, and stands only if that was the token drawn here.
                if draw == next_draw or output.finish_reason or token != draft[accepted]:
                    break
                accepted += 1
            if choice.proposed and choice.checked_for is not None:
                choice.accept(accepted)
                choice.checked_for.learn(choice.proposed, accepted)
                totals.drafted_tokens += choice.proposed
                totals.accepted_tokens += accepted
            totals.generated_tokens += accepted + (token >= 0)
            if output.finish_reason:
                self._finish(choice)
            elif self._masks_ahead:
                choice.mask = self.request.filter.allowed(choice.output_ids, output.constraint)
        if not self._unfinished:
            self._conclude()

    def _miss_draw(self, failure: RequestError | None) -> None:
        """A wrong guess that overflows can spoil all the job's tokens in its step, since a share of
        0 in NaN is NaN. So logits count as broken only once computed with no guesses."""
        choices = self._choices.values()
        has_guessed = self._make_guesser and any(choice.drafted_by for choice in choices)
        if not (isinstance(failure, BrokenLogitsError) and (has_guessed or self.is_spoilt)):
            raise failure or RequestError(*NOTHING_SURVIVES)
        self._make_guesser, self.is_spoilt = None, True
        for choice in choices:
            choice.guesser = None

    def _finish(self, choice: _Choice) -> None:
        self.ended.append(choice)
        self._unfinished -= 1
        choice.mask = choice.hook = choice.guesser = choice.output.constraint = None
        if self.stream:
            self._announce_news(self._choices.pop(choice.index))

    def gather_news(self) -> None:
        for choice in self._choices.values():
            if len(choice.output_ids) > choice.tokens_sent:
                self._announce_news(choice)

    def _announce_news(self, choice: _Choice) -> None:
        output = choice.output
        score = output.score(output.cumulative_logprob) if self._ranked else None
        for copy in range(choice.index, choice.index + self._copies):
            self.announce(output.delta(copy, choice.tokens_sent, score))
        choice.tokens_sent = len(output.tokens)
        output.forget_sent()

    def settle(self) -> None:
        if not self.max_tokens and self.is_scored:
            (choice,) = (*self.running, *self.waiting)
            assert isinstance(choice, _Choice)
            self._begin(choice)
            choice.output.finish_reason = "length"
            self.stream = False
            self._conclude()

    def _conclude(self) -> None:
        self.done = True
        if self.stream:
            return
        outputs = [self._choices[index].output for index in range(self.size)] * self._copies
        if self._ranked:
            scored = [(each.score(each.cumulative_logprob), each) for each in outputs]
            scored.sort(key=lambda pair: -pair[0])
            for index, (score, output) in enumerate(scored[: self.request.params.n]):
                self.announce(output.delta(index, score=score))
        else:
            for index, output in enumerate(outputs):
                self.announce(output.delta(index))
