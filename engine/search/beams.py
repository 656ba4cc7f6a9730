"""Beam search. The device selects each step's beams and goes on; the host follows a step behind."""

import bisect
from typing import Any, NamedTuple

from prong.engine.constraints.phrases import PhraseProgress
from prong.engine.errors import RequestError
from prong.engine.plan import (
    FREE,
    BeamDraw,
    BeamMove,
    BeamRows,
    Candidate,
    DrawPlan,
    DrawResult,
)
from prong.engine.request import ChoiceDelta
from prong.engine.scheduling.group import Sequence
from prong.engine.scheduling.scheduler import Ready
from prong.engine.search.beam_banks import allocate
from prong.engine.search.beam_results import BeamResults
from prong.engine.search.request import Request
from prong.engine.search.search import NOTHING_SURVIVES, Search
from prong.engine.search.token_filter import mask_of_set
from prong.engine.search.transcript import Transcript
from prong.engine.token_mask import TokenMask


class _Beam(NamedTuple):
    transcript: Transcript
    # The sum of its processed log-probabilities.
    total: float
    phrases: PhraseProgress | None
    # The index of the sequence whose row holds it.
    seat: int


class BeamSearch(Search):
    def __init__(self, request: Request, stream: bool) -> None:
        self._sequences = [Sequence(index) for index in range(request.width)]
        super().__init__(request, stream, self._sequences, lockstep=True)
        self.selects_on_host = request.phrases is not None
        self._beams = [_Beam(Transcript.start(request, []), 0.0, request.phrases, 0)]
        self._results = BeamResults(request)
        self._hook = request.make_hook() if request.make_hook else None
        self._length = 0
        self._text_sent = self._tokens_sent = 0
        self._endings: dict[int, tuple[TokenMask, TokenMask]] = {}

    def _place(self) -> BeamRows:
        """Living beams' rows first: a candidate names its parent by its place among them."""
        living = {beam.seat for beam in self._beams}
        seats = sorted(range(self.size), key=lambda seat: seat not in living)
        start = len(self.prompt) - 1
        return BeamRows(
            [self._sequences[seat].row for seat in seats], start, start + self._length + 1
        )

    def plan_draws(self, ready: list[Ready], plan: DrawPlan) -> list[Ready]:
        request, first_draw = self.request, len(plan.rules)
        for transcript, _, phrases, seat in self._beams:
            sequence, token, _ = ready[seat]
            may_end = phrases is None or phrases.complete
            if not (may_end and request.filter.is_open):
                mask = request.filter.allowed(transcript.tokens, transcript.constraint, may_end)
                if mask is not None:
                    plan.masks[len(plan.rules)] = mask
            if self._hook is not None:
                plan.hooks[len(plan.rules)] = (self._hook, self.prompt + transcript.tokens)
            plan.draws += (token, sequence.row, len(self.prompt) + self._length, FREE, 0)
            plan.rules.append(request.rule)
        totals = [beam.total for beam in self._beams]
        endings = [self._ending_tokens(beam.transcript) for beam in self._beams]
        wanted = [self._advancing(beam) for beam in self._beams] if self.selects_on_host else None
        plan.beams.append(BeamDraw(first_draw, self._place(), totals, endings, wanted))
        # Rows may change hands before this step is read, so its order of seats is kept.
        living = {beam.seat for beam in self._beams}
        return sorted(ready, key=lambda entry: entry[0].index not in living)

    def _ending_tokens(self, transcript: Transcript) -> TokenMask | None:
        ids = self.request.filter
        by_id = mask_of_set(ids.finishing_ids, ids.vocab_size) if ids.finishing_ids else None
        if self._length < self.request.params.min_tokens:
            return by_id
        by_text = transcript.decoder.stopping_tokens()
        if by_id is None or by_text is None:
            return by_text if by_id is None else by_id
        if id(by_text) not in self._endings:
            self._endings[id(by_text)] = (by_text, by_text | by_id)
        return self._endings[id(by_text)][1]

    def _advancing(self, beam: _Beam) -> TokenMask | None:
        tokens = beam.phrases.advancing_tokens() if beam.phrases else ()
        return mask_of_set(frozenset(tokens), self.request.filter.vocab_size) if tokens else None

    def record(self, ready: list[Ready], first_draw: int, result: DrawResult) -> int:
        for draw in range(first_draw, first_draw + len(self._beams)):
            if draw in result.failures:
                raise result.failures[draw]
        unfinished, finishing = result.candidates[first_draw]
        last_step = self._length + 1 == self.max_tokens
        if self.selects_on_host:
            unfinished, finishing = self._select(unfinished, finishing, last_step)

        def grow(candidate: Candidate) -> Transcript:
            transcript = self._beams[candidate.beam].transcript.fork()
            top = result.top_logprobs.get(first_draw + candidate.beam, ())
            transcript.append(candidate.token, candidate.logprob, top)
            return transcript

        # A candidate becomes a result only if it ranks within the width.
        leading = set(sorted(unfinished + finishing, key=_rank)[: self.size])
        for candidate in finishing:
            if candidate in leading:
                self._offer(grow(candidate), candidate.score)
        beams = []
        for (sequence, _, _), candidate in zip(ready, unfinished, strict=False):
            transcript = grow(candidate)
            if transcript.finish_reason is None:
                beams.append(
                    _Beam(transcript, candidate.score, self._after(candidate), sequence.index)
                )
            elif candidate in leading:
                self._offer(transcript, candidate.score)
        if self.selects_on_host and beams:
            self.move = BeamMove(self._place(), [candidate.beam for candidate in unfinished])

        self._beams = sorted(beams, key=lambda beam: beam.seat)
        self._length += 1
        if not beams or self._results.is_settled(max(beam.total for beam in beams), self._length):
            self._conclude()
        else:
            self._reseat()
            if self.stream:
                self._send_what_is_certain()
        return len(unfinished)

    def _after(self, candidate: Candidate) -> PhraseProgress | None:
        phrases = self._beams[candidate.beam].phrases
        return phrases and phrases.after(candidate.token)

    def _select(
        self, unfinished: list[Candidate], finishing: list[Candidate], last_step: bool
    ) -> tuple[list[Candidate], list[Candidate]]:
        def progress(candidate: Candidate) -> PhraseProgress:
            phrases = self._after(candidate)
            assert phrases is not None
            return phrases

        finishing = [candidate for candidate in finishing if progress(candidate).complete]
        if last_step:
            return [], finishing + [each for each in unfinished if progress(each).complete]
        return allocate(unfinished, lambda each: progress(each).bank, self.size), finishing

    def _offer(self, transcript: Transcript, total: float) -> None:
        # A stop string may cut a required phrase off again.
        phrases = self.request.phrases
        if phrases is None or phrases.is_met_by("".join(transcript.pieces)):
            self._results.offer(transcript, total)

    def _reseat(self) -> None:
        """Tells the scheduler each row's tokens. An empty seat idles on a living beam's."""
        for sequence in self._sequences:
            sequence.output = self._beams[0].transcript.tokens
        for beam in self._beams:
            self._sequences[beam.seat].output = beam.transcript.tokens

    def _send_what_is_certain(self) -> None:
        """The winner will be the best result so far, or will grow from a running beam."""
        contenders = [beam.transcript for beam in self._beams]
        contenders += [finished.transcript for finished in self._results.ranked[:1]]
        texts = ["".join(each.pieces) for each in contenders]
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
        for index, (score, _, transcript) in enumerate(
            self._results.ranked[: self.request.params.n]
        ):
            delta = transcript.ranked_delta(index, score, 0 if index else self._tokens_sent)
            delta.text = delta.text[0 if index else self._text_sent :]
            self.announce(delta)


def _rank(candidate: Candidate) -> tuple[float, int, int]:
    return -candidate.score, candidate.beam, candidate.token


def _common_length(sequences: list[Any]) -> int:
    """What the least and the greatest have in common, all have."""
    least, greatest = min(sequences), max(sequences)
    lengths = range(1, len(least) + 1)
    return bisect.bisect_left(lengths, True, key=lambda end: least[:end] != greatest[:end])
