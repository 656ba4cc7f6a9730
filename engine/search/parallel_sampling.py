"""n independent choices, or the best n of more."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..errors import RequestError
from ..plan import FREE, DrawPlan, DrawResult, Hook
from ..scheduling.batch_builder import Ready
from ..scheduling.sequence_group import Call, Drafter, Sequence
from ..stats import Totals
from ..token_mask import TokenMask
from .generation import NOTHING_SURVIVES, Generation
from .prepared_request import HostCost, PreparedRequest
from .sequence_output import SequenceOutput


def noise_key(seed: int, index: int) -> int:
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@dataclass(slots=True)
class _Choice:
    output: SequenceOutput
    key: int
    hook: Hook | None
    tokens_sent: int = 0
    # Of its next draw, unless that is quick to work out.
    mask: TokenMask | None = None


class ParallelSampling(Generation):
    """One prompt's sampled or greedy choices, each an independent sequence on the shared stem."""

    def __init__(
        self,
        call: Call,
        request: PreparedRequest,
        stream: bool,
        make_drafter: Callable[[list[int]], Drafter] | None,
    ) -> None:
        params = request.params
        self._ranked = params.best_of is not None or params.use_beam_search
        # Where all choices must be equal, one sequence stands for them. Beams come here only
        # when they have no room to grow, and equal beams count once.
        alike = not request.max_tokens or not (
            request.sampler_config.temperature or request.make_hook
        )
        self._copies = params.n if alike and not params.use_beam_search else 1
        sequences = [Sequence(index) for index in range(1 if alike else request.width)]
        # The best of one is known from the start, and clients send that as a default.
        waits_for_all = self._ranked and request.width > 1
        super().__init__(call, request, stream and not waits_for_all, sequences, lockstep=False)
        self._unfinished = len(sequences)
        self._choices: dict[int, _Choice] = {}
        self._masks_ahead = request.host_cost is not HostCost.SLIGHT
        self._unprepared = sequences if self._masks_ahead and request.max_tokens else []
        # A grammar and the operator's processors have state that a rejected draft would spoil.
        self._make_drafter = None if request.constraint or request.make_hook else make_drafter

    def _begin(self, sequence: Sequence) -> _Choice:
        request = self.request
        choice = self._choices[sequence.index] = _Choice(
            SequenceOutput.start(request, sequence.output_ids),
            noise_key(request.seed, sequence.index),
            request.make_hook() if request.make_hook else None,
        )
        if self._make_drafter is not None:
            sequence.drafter = self._make_drafter(self.prompt)
        return choice

    def unsent(self) -> list[tuple[SequenceOutput, int]]:
        choices = () if self.stream else list(self._choices.values())
        return [(choice.output, self._copies) for choice in choices]

    def prepare_draws(self) -> Iterator[None]:
        self.settle()
        sequences, self._unprepared, mask = self._unprepared, [], None
        for at, sequence in enumerate(sequences):
            if at:
                yield
            choice = self._choices.get(sequence.index) or self._begin(sequence)
            # Every choice starts with the same mask.
            if sequence.output_ids or not at:
                mask = self.request.filter.allowed(sequence.output_ids, choice.output.constraint)
            choice.mask = mask

    def plan_draws(self, ready: list[Ready], plan: DrawPlan) -> list[Ready]:
        sampler_config, token_filter, drawing = self.request.sampler_config, self.request.filter, []
        for entry in ready:
            sequence, token, draft = entry
            if sequence.finished:
                continue
            drawing.append(entry)
            choice = self._choices.get(sequence.index) or self._begin(sequence)
            output_ids, mask = sequence.output_ids, choice.mask
            length = len(self.prompt) + len(output_ids)
            for ahead in range(len(draft) + 1):
                if not token_filter.is_open and (ahead or not self._masks_ahead):
                    mask = token_filter.allowed(
                        output_ids + draft[:ahead] if ahead else output_ids, None
                    )
                if mask is not None:
                    plan.masks[len(plan.configs)] = mask
                if choice.hook is not None:
                    plan.hooks[len(plan.configs)] = (choice.hook, self.prompt + output_ids)
                plan.add_draw(
                    sampler_config, token + ahead, sequence.row, length + ahead, FREE, choice.key
                )
        return drawing

    def record(
        self, ready: list[Ready], first_draw: int, result: DrawResult, totals: Totals
    ) -> Iterator[None]:
        for at, (sequence, _, draft) in enumerate(ready):
            if at:
                yield
            choice = self._choices[sequence.index]
            output, accepted = choice.output, 0
            while True:
                draw = first_draw + accepted
                if (token := result.tokens[draw]) < 0:
                    raise result.failures.get(draw) or RequestError(*NOTHING_SURVIVES)
                output.append(token, result.logprobs[draw], result.top_logprobs.get(draw, b""))
                # The next draw saw the draft, and stands only if that was the token drawn here.
                if output.finish_reason or accepted == len(draft) or token != draft[accepted]:
                    break
                accepted += 1
            first_draw += len(draft) + 1
            if draft and sequence.drafter is not None:
                sequence.drafter.learn(len(draft), accepted)
                sequence.drawn += accepted
                sequence.computed += accepted
                totals.accepted_tokens += accepted
            totals.generated_tokens += accepted + 1
            if self.stream:
                self._send_deltas(sequence.index, choice)
            if output.finish_reason:
                self._finish(sequence, choice)
            elif self._masks_ahead:
                self._unprepared.append(sequence)
        if not self._unfinished:
            self._conclude()
        elif self._unprepared:
            yield from self.prepare_draws()

    def _finish(self, sequence: Sequence, choice: _Choice) -> None:
        self.ended.append(sequence)
        self._unfinished -= 1
        choice.mask = choice.hook = choice.output.constraint = None
        if self.stream:
            del self._choices[sequence.index]

    def _send_deltas(self, index: int, choice: _Choice) -> None:
        output = choice.output
        score = output.score(output.cumulative_logprob) if self._ranked else None
        for copy in range(index, index + self._copies):
            self.announce(output.delta(copy, choice.tokens_sent, score))
        choice.tokens_sent, output.text = len(output.tokens), ""
        if output.logprobs is not None:
            output.logprobs.packed.clear()

    def settle(self) -> None:
        if not self.max_tokens and self.is_scored:
            (sequence,) = (*self.running, *self.waiting)
            self._begin(sequence).output.finish_reason = "length"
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
