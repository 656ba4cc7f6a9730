"""n independent choices, or the best n of more."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from prong.engine.errors import RequestError
from prong.engine.plan import FREE, DrawPlan, DrawResult, Hook
from prong.engine.scheduling.group import Drafter, Sequence
from prong.engine.scheduling.spans import Ready
from prong.engine.search.request import Request
from prong.engine.search.search import NOTHING_SURVIVES, Search
from prong.engine.search.transcript import Transcript


def noise_key(seed: int, index: int) -> int:
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@dataclass(slots=True)
class _Choice:
    transcript: Transcript
    key: int
    hook: Hook | None
    tokens_sent: int = 0
    pieces_sent: int = 0


class Sampling(Search):
    def __init__(
        self, request: Request, stream: bool, make_drafter: Callable[[list[int]], Drafter] | None
    ) -> None:
        params = request.params
        self._ranked = params.best_of is not None or params.use_beam_search
        # Where all choices must be equal, one sequence stands for them. Beams come here only
        # when they have no room to grow, and equal beams count once.
        alike = not request.max_tokens or not (request.rule.temperature or request.make_hook)
        self._copies = params.n if alike and not params.use_beam_search else 1
        sequences = [Sequence(index) for index in range(1 if alike else request.width)]
        # The best of one is known from the start, and clients send that as a default.
        waits_for_all = self._ranked and request.width > 1
        super().__init__(request, stream and not waits_for_all, sequences, lockstep=False)
        self._unfinished = len(sequences)
        self._choices: dict[int, _Choice] = {}
        # A grammar and the operator's processors have state that a rejected draft would spoil.
        self._make_drafter = None if request.constraint or request.make_hook else make_drafter

    def _begin(self, sequence: Sequence) -> _Choice:
        request = self.request
        choice = self._choices[sequence.index] = _Choice(
            Transcript.start(request, sequence.output),
            noise_key(request.seed, sequence.index),
            request.make_hook() if request.make_hook else None,
        )
        if self._make_drafter is not None:
            sequence.drafter = self._make_drafter(self.prompt)
        return choice

    def plan_draws(self, ready: list[Ready], plan: DrawPlan) -> list[Ready]:
        rule, token_filter, drawing = self.request.rule, self.request.filter, []
        for entry in ready:
            sequence, token, draft = entry
            if sequence.finished:
                continue
            drawing.append(entry)
            choice = self._choices.get(sequence.index) or self._begin(sequence)
            output = sequence.output
            length = len(self.prompt) + len(output)
            for ahead in range(len(draft) + 1):
                if not token_filter.is_open:
                    said = output + draft[:ahead] if ahead else output
                    mask = token_filter.allowed(said, choice.transcript.constraint)
                    if mask is not None:
                        plan.masks[len(plan.rules)] = mask
                # Only once the mask is made: if that fails, this index goes to another job.
                if choice.hook is not None:
                    plan.hooks[len(plan.rules)] = (choice.hook, self.prompt + output)
                plan.draws += (token + ahead, sequence.row, length + ahead, FREE, choice.key)
                plan.rules.append(rule)
        return drawing

    def record(self, ready: list[Ready], first_draw: int, result: DrawResult) -> int:
        kept = 0
        for sequence, _, draft in ready:
            choice = self._choices[sequence.index]
            transcript, accepted = choice.transcript, 0
            while True:
                draw = first_draw + accepted
                if (token := result.tokens[draw]) < 0:
                    raise result.failures.get(draw) or RequestError(*NOTHING_SURVIVES)
                transcript.append(token, result.logprobs[draw], result.top_logprobs.get(draw, ()))
                # The next draw saw the draft, and stands only if that was the token drawn here.
                if transcript.finish_reason or accepted == len(draft) or token != draft[accepted]:
                    break
                accepted += 1
            first_draw += len(draft) + 1
            kept += accepted + 1
            if draft and sequence.drafter is not None:
                sequence.drafter.learn(len(draft), accepted)
                sequence.drawn += accepted
                sequence.computed += accepted
            if self.stream:
                self._send_news(sequence.index, choice)
            if transcript.finish_reason:
                self.ended.append(sequence)
                self._unfinished -= 1
        if not self._unfinished:
            self._conclude()
        return kept

    def _send_news(self, index: int, choice: _Choice) -> None:
        transcript = choice.transcript
        text = "".join(transcript.pieces[choice.pieces_sent :])
        for copy in range(index, index + self._copies):
            delta = transcript.delta(copy, choice.tokens_sent, text)
            if self._ranked and delta.finish_reason:
                total = delta.cumulative_logprob = transcript.cumulative_logprob
                delta.score = transcript.score(total)
            self.announce(delta)
        choice.tokens_sent, choice.pieces_sent = len(transcript.tokens), len(transcript.pieces)

    def settle(self) -> None:
        if not self.max_tokens and self.is_scored:
            (sequence,) = (*self.running, *self.waiting)
            self._begin(sequence).transcript.finish_reason = "length"
            self.stream = False
            self._conclude()

    def _conclude(self) -> None:
        self.done = True
        if self.stream:
            return
        transcripts = [self._choices[index].transcript for index in range(self.size)] * self._copies
        if self._ranked:
            scored = [(each.score(each.cumulative_logprob), each) for each in transcripts]
            scored.sort(key=lambda pair: -pair[0])
            for index, (score, transcript) in enumerate(scored[: self.request.params.n]):
                self.announce(transcript.ranked_delta(index, score))
        else:
            for index, transcript in enumerate(transcripts):
                self.announce(transcript.delta(index))
