"""Runs a step's draws through one chain of processors, a bounded run of them at a time."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from prong.kernels.follow_beams import follow_beams
from prong.kernels.gumbel_sample import gumbel_sample
from prong.kernels.normaliser import sum_chunks
from prong.kernels.penalties import apply_penalties
from prong.kernels.tables import BROKEN_LOGITS, ENTRY, NO_TOKEN, OUTCOME, Records
from prong.kernels.top_entries import top_entries
from prong.kernels.truncate import truncate

from ..device.graphs import Graphs, bucket, buckets
from ..device.transfer import Fence, Mirror, Uploader, clear_table, download, to_device
from ..errors import BrokenLogitsError, RequestError
from ..models.decoder import Scorer
from ..plan import BeamMove, BeamRows, DrawPlan, DrawResult
from .draw_table import TopKRequests, write_draw_table
from .processors import RETURNED_NAN
from .top_k_plan import TopKPlan, beam_table

# For each draw. Few draws have more top-k requests, and a program takes those in turn.
TOP_K_PROGRAMS = 2


@dataclass(frozen=True)
class SamplingBuffers:
    """The fixed device memory of the sampling kernels."""

    table: Tensor
    # A run's logits, and then as many rows for processed copies of them.
    logits: Tensor
    # Scratch for penalties and for truncation, all zeros between launches.
    counts: Tensor
    chunk_sums: Tensor
    leaders: Tensor
    outcomes: Tensor
    entries: Tensor
    # A row for each program that lists best tokens.
    shortlists: Tensor


@dataclass(slots=True)
class PendingDraws:
    """A step's draws, queued on the device. `result` waits for them and reads them."""

    fence: Fence
    outcomes: list[Records]
    entries: Records | None
    top_k: TopKPlan
    failures: dict[int, RequestError]
    hooked: frozenset[int]

    def result(self) -> DrawResult:
        self.fence.wait()
        outcomes = np.frombuffer(b"".join([run.data for run in self.outcomes]), OUTCOME)
        tokens, normalisers = outcomes["token"].tolist(), outcomes["normaliser"]
        if BROKEN_LOGITS in tokens or not math.isfinite(sum(normalisers.tolist())):
            normalisers = self._find_failures(tokens, normalisers)
        for draw in self.failures:
            tokens[draw] = NO_TOKEN
        logprobs = (outcomes["logit"] - normalisers).tolist()
        result = DrawResult(tokens, logprobs, [b""] * len(tokens), self.failures, {})
        if self.entries is not None:
            entries = self.entries.view(ENTRY)[:, 0]
            result.top_logprobs = self.top_k.top_logprobs(entries, normalisers)
            result.candidates = self.top_k.candidates(entries, normalisers)
        return result

    def _find_failures(self, tokens: list[int], normalisers: Records) -> Records:
        """Fails the draws whose logits are broken. Returns normalisers that are all finite."""
        is_finite = np.isfinite(normalisers)
        for draw in np.flatnonzero(np.equal(tokens, BROKEN_LOGITS) | ~is_finite).tolist():
            # The normaliser is taken before any processor runs.
            if draw in self.hooked and is_finite[draw]:
                self.failures.setdefault(draw, RequestError(*RETURNED_NAN))
            else:
                self.failures[draw] = BrokenLogitsError()
        return np.where(is_finite, normalisers, np.float32(0))


class Sampler:
    """Queues a step's draws: logits, masks and penalties, hooks, truncation and the choice."""

    def __init__(self, decoder: Scorer, buffers: SamplingBuffers, graphs: Graphs) -> None:
        self._decoder, self._buffers, self._graphs = decoder, buffers, graphs
        self._run_length, self._vocab_size = buffers.counts.shape
        self._device, self._upload = buffers.table.device, Uploader(buffers.table)
        # A step's draws are read before the next are queued, so each run's mirror serves them all.
        self._outcomes: dict[int, Mirror] = defaultdict(partial(Mirror, buffers.outcomes))
        self._entries = Mirror(buffers.entries)

    def load_kernels(self) -> None:
        buffers = self._buffers
        clear_table(buffers.table)
        for draws in buckets(self._run_length):
            self.draw_from(self._decoder, draws)
        top_entries(buffers.entries, None, buffers.shortlists[:1], buffers.table)
        self.move_beams(BeamMove(BeamRows([0], 0, 0), []))

    def launch(self, plan: DrawPlan) -> PendingDraws:
        buffers, length = self._buffers, self._run_length
        top_k = TopKPlan(plan, len(buffers.entries), self._vocab_size, length)
        outcomes: list[Records] = []
        failures: dict[int, RequestError] = {}
        for start in range(0, len(plan.configs), length):
            run = range(start, min(start + length, len(plan.configs)))
            self._launch_run(plan, run, top_k, failures)
            outcomes.append(self._outcomes[start].download(len(run)))
        if top_k.selections:
            table = to_device(beam_table(top_k.groups, top_k.selections), self._device)
            top_entries(buffers.entries, None, buffers.shortlists[: len(top_k.selections)], table)
            if top_k.groups:
                self._follow(buffers.entries, table, len(top_k.groups))
        entries = self._entries.download(top_k.visible) if top_k.visible else None
        hooked = frozenset(plan.hooks)
        return PendingDraws(Fence(self._device), outcomes, entries, top_k, failures, hooked)

    def upload_plain(self, plan: DrawPlan) -> None:
        """Uploads one run of draws for `draw_from`. They have no hooks, and list no tokens."""
        length, run = self._run_length, range(len(plan.configs))
        self._upload(write_draw_table(plan, run, TopKRequests(self._vocab_size, length), length)[0])

    def draw_from(self, scorer: Scorer, draws: int) -> None:
        """Runs the uploaded draws, at most so many, on that scorer's logits."""
        self._score(scorer, draws)
        self._choose(draws)

    def _launch_run(
        self, plan: DrawPlan, run: range, top_k: TopKPlan, failures: dict[int, RequestError]
    ) -> None:
        length = self._run_length
        own_requests = top_k.of_run[run.start // length]
        table, scores_rows = write_draw_table(plan, run, own_requests, length)
        self._upload(table)
        draws = bucket(len(run), length)
        self._graphs.run(("score", draws), lambda: self._score(self._decoder, draws))
        if hooked := [draw for draw in plan.hooks if draw in run]:
            logits = self._buffers.logits
            scores = {draw: logits[scores_rows[draw - run.start]] for draw in hooked}
            self._run_hooks(plan, scores, failures)
        self._graphs.run(("choose", draws), lambda: self._choose(draws))

    def _run_hooks(
        self, plan: DrawPlan, scores: dict[int, Tensor], failures: dict[int, RequestError]
    ) -> None:
        """Each changes a copy on the host of its draw's scores. One wait serves them all."""
        copies = {draw: download(row) for draw, row in scores.items()}
        Fence(self._device).wait()
        for draw, copy in copies.items():
            hook, tokens = plan.hooks[draw]
            try:
                hook(tokens, copy)
                scores[draw].copy_(copy, non_blocking=True)
            except RequestError as error:
                failures[draw] = error

    def _score(self, scorer: Scorer, draws: int) -> None:
        buffers, cache = self._buffers, self._decoder.cache
        table, chunk_sums = buffers.table, buffers.chunk_sums[:draws]
        scorer.score(buffers.logits[:draws], table)
        sum_chunks(chunk_sums, buffers.logits, table)
        apply_penalties(
            buffers.counts[:draws], buffers.logits, chunk_sums, table,
            cache.slot_table, cache.slot_tokens,
        )  # fmt: skip

    def _choose(self, draws: int) -> None:
        buffers, next_tokens = self._buffers, self._decoder.cache.next_tokens
        table, logits, chunk_sums = buffers.table, buffers.logits, buffers.chunk_sums[:draws]
        truncate(logits, buffers.counts[:draws], table)
        gumbel_sample(buffers.outcomes, next_tokens, buffers.leaders, logits, chunk_sums, table)
        top_entries(buffers.entries, logits, buffers.shortlists[: TOP_K_PROGRAMS * draws], table)

    def move_beams(self, move: BeamMove) -> None:
        chosen = np.zeros(len(move.place.rows), ENTRY)
        chosen["beam"][: len(move.parents)] = move.parents
        entries = to_device(chosen.view(np.int32).reshape(len(chosen), -1), self._device)
        self._follow(entries, to_device(beam_table([(move.place, 0)], []), self._device), 1)

    def _follow(self, entries: Tensor, table: Tensor, groups: int) -> None:
        cache = self._decoder.cache
        follow_beams(cache.slot_table, cache.next_tokens, entries, table, groups, cache.side_table)
