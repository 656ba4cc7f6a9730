"""Beam search. The device selects each step's beams and goes on; the host follows a step behind."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ..constraints.phrases import PhraseProgress
from ..errors import RequestError
from ..plan import BeamDraw, BeamMove, BeamRows, Candidate, DrawPlan, DrawResult, Hook
from ..request import ChoiceDelta
from ..scheduling.sequence_group import Call, Sequence
from ..stats import Totals
from .beam_banks import select_by_bank
from .beam_masks import BeamMasks
from .beam_results import BeamResults
from .generation import NOTHING_SURVIVES, Generation
from .prepared_request import PreparedRequest
from .sequence_output import SequenceOutput


@dataclass(slots=True)
class _Beam:
    output: SequenceOutput
    # The sum of its processed log-probabilities.
    total: float
    phrases: PhraseProgress | None
    # The index of the sequence whose row holds it.
    seat: int


class BeamSearch(Generation):
    """One prompt's beam search, whose beams run in lockstep on a fixed set of sequences."""

    __slots__ = (
        "_beams", "_hook", "_length", "_masks", "_move", "_results", "_seats", "_sequences",
        "_text_sent", "_tokens_sent",
    )  # fmt: skip

    def __init__(self, call: Call, request: PreparedRequest, stream: bool) -> None:
        self._sequences = [Sequence(index) for index in range(request.width)]
        super().__init__(call, request, stream, self._sequences, lockstep=True)
        self.selects_on_host = request.phrases is not None
        self._beams = [_Beam(SequenceOutput.start(request, []), 0.0, request.phrases, 0)]
        self._results = BeamResults(request)
        # Living beams' first: a candidate names its parent by its place among them.
        self._seats = list(range(request.width))
        self._masks = BeamMasks(request)
        # The host's selection, until the device is told: the seats then, and each one's parent.
        self._move: tuple[list[int], list[int]] | None = None
        self._hook: Hook | None = None
        self._length = 0
        self._text_sent = self._tokens_sent = 0

    def _place(self, seats: list[int], length: int) -> BeamRows:
        start = len(self.prompt) - 1
        return BeamRows([self._sequences[seat].row for seat in seats], start, start + length)

    def unsent(self) -> list[tuple[SequenceOutput, int]]:
        return [(each.output, 1) for each in self._beams]

    def take_move(self) -> BeamMove | None:
        move, self._move = self._move, None
        # Beams that were preempted are computed again from their tokens.
        if move is None or not self.running:
            return None
        return BeamMove(self._place(move[0], self._length), move[1])

    def prepare_draws(self) -> Iterator[None]:
        if self.request.make_hook and self._hook is None:
            self._hook = self.request.make_hook()
        yield from self._masks.prepare([(beam.output, beam.phrases) for beam in self._beams])

    def plan_draws(self, ready: list[Sequence], plan: DrawPlan) -> list[Sequence]:
        sampler_config, masks = self.request.sampler_config, self._masks
        first_draw = len(plan.configs)
        length = len(self.prompt) + self._length
        for beam, mask in zip(self._beams, masks.allowed, strict=True):
            sequence = ready[beam.seat]
            if mask is not None:
                plan.masks[len(plan.configs)] = mask
            if self._hook is not None:
                plan.hooks[len(plan.configs)] = (self._hook, self.prompt + beam.output.tokens)
            plan.add_draw(sampler_config, sequence.hidden, sequence.row, length)

        place, totals = self._place(self._seats, self._length + 1), [b.total for b in self._beams]
        stages = [len(list(run)) for _, run in groupby(each.stage for each in self._progress())]
        plan.beams.append(
            BeamDraw(
                first_draw, place, totals, masks.endings, masks.most_endings, masks.wanted, stages
            )
        )
        return ready

    def _progress(self) -> list[PhraseProgress]:
        return [beam.phrases for beam in self._beams if beam.phrases is not None]

    def record(
        self, ready: list[Sequence], first_draw: int, result: DrawResult, totals: Totals
    ) -> Iterator[None]:
        for draw, failure in result.failures.items():
            if first_draw <= draw < first_draw + len(self._beams):
                raise failure
        listed = result.candidates[first_draw]
        if self.selects_on_host:
            last_step = self._length + 1 == self.max_tokens
            listed = yield from select_by_bank(listed, self._progress(), self.size, last_step)
        unfinished, finishing = listed
        # A candidate becomes a result only if it ranks within the width. With none finishing,
        # all do, and `leading` is left empty.
        leading = set(sorted(unfinished + finishing, key=_rank)[: self.size] if finishing else ())
        finishing = [candidate for candidate in finishing if candidate in leading]
        last_children = {candidate.beam: candidate for candidate in finishing + unfinished}

        def grow(candidate: Candidate) -> SequenceOutput:
            _, token, logprob, parent = candidate
            output = self._beams[parent].output
            # A beam's last child takes its output over.
            if last_children[parent] is not candidate:
                output = output.fork()
            output.append(token, logprob, result.top_logprobs[first_draw + parent])
            return output

        for candidate in finishing:
            self._offer(grow(candidate), candidate.score)
            yield
        beams = []
        for seat, candidate in zip(self._seats, unfinished, strict=False):
            output = grow(candidate)
            if output.finish_reason is None:
                phrases = self._beams[candidate.beam].phrases
                phrases = phrases and phrases.after(candidate.token)
                beams.append(_Beam(output, candidate.score, phrases, seat))
            elif not leading or candidate in leading:
                self._offer(output, candidate.score)
            yield
        if self.selects_on_host and beams:
            self._move = self._seats, [candidate.beam for candidate in unfinished]

        self._beams = beams
        self._length += 1
        totals.generated_tokens += len(unfinished)
        if not beams or self._results.is_settled(max([beam.total for beam in beams]), self._length):
            self._conclude()
        else:
            self._reseat()
            yield from self.prepare_draws()

    def _offer(self, output: SequenceOutput, total: float) -> None:
        # A stop string may cut a required phrase off again.
        phrases = self.request.phrases
        if phrases is None or phrases.is_met_by(output.text):
            self._results.offer(output, total)

    def _reseat(self) -> None:
        """Tells the scheduler each row's tokens. An empty seat idles on a living beam's."""
        self._seats = [beam.seat for beam in self._beams]
        for beam in self._beams:
            self._sequences[beam.seat].output_ids = beam.output.tokens
        if len(self._beams) < self.size:
            for seat in sorted(set(range(self.size)).difference(self._seats)):
                self._sequences[seat].output_ids = self._beams[0].output.tokens
                self._seats.append(seat)

    def gather_news(self) -> None:
        """What is certain: the winner is the best result so far, or grows from a running beam."""
        contenders = [beam.output for beam in self._beams]
        contenders += [finished.output for finished in self._results.ranked[:1]]
        texts = [each.text for each in contenders]
        text = texts[0][: _common_length(texts)]
        tokens = _common_length([each.tokens for each in contenders])
        if len(text) > self._text_sent or tokens > self._tokens_sent:
            new = slice(self._tokens_sent, tokens)
            logprobs = contenders[0].logprobs
            delta = ChoiceDelta(0, text[self._text_sent :], contenders[0].tokens[new], tokens)
            delta.logprobs = None if logprobs is None else logprobs[new]
            self.announce(delta)
            self._text_sent, self._tokens_sent = len(text), tokens

    def _conclude(self) -> None:
        if not self._results.ranked:
            if self.request.phrases is None:
                raise RequestError(*NOTHING_SURVIVES)
            raise RequestError(
                "force_words",
                "the search found no text with every phrase: raise max_tokens or the beam width",
            )
        self.done = True
        for index, (score, _, output) in enumerate(self._results.ranked[: self.request.params.n]):
            delta = output.delta(index, 0 if index else self._tokens_sent, score)
            if not index:
                delta.text = delta.text[self._text_sent :]
                delta.logprobs = delta.logprobs and delta.logprobs[self._tokens_sent :]
            self.announce(delta)


def _rank(candidate: Candidate) -> tuple[float, int, int]:
    return -candidate.score, candidate.beam, candidate.token


def _common_length(sequences: list[Any]) -> int:
    """What the least and the greatest have in common, all have."""
    least, greatest = min(sequences), max(sequences)
    lengths = range(1, len(least) + 1)
    return bisect.bisect_left(lengths, True, key=lambda end: least[:end] != greatest[:end])
