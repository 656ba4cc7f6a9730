"""One step of the engine: schedule, run, record, with the device always a step ahead."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from time import monotonic

from .device.memory import is_out_of_memory
from .drafting.stage import DraftStage, PendingDrafts
from .errors import BrokenLogitsError, InternalError, RequestError, as_request_error
from .execution.runner import Runner
from .output_stream import OutputStream, Waiter, wake
from .plan import BeamMove, DrawPlan, DrawResult
from .sampling.sampler import PendingDraws
from .scheduling.batch_builder import Step
from .scheduling.scheduler import Scheduler
from .scheduling.sequence_group import Sequence
from .search.beams import BeamSearch
from .search.call import RunningCall
from .search.generation import Generation
from .search.host_work import await_elsewhere
from .search.parallel_sampling import ParallelSampling
from .search.prepared_request import HostCost, PreparedRequest
from .search.suffix_guesser import SuffixGuesser
from .stats import Totals
from .streams import release_spare_memory

log = logging.getLogger(__name__)

# Steps that may run out of memory, with no job ending between them, before one is given up.
_MOST_RETRIES = 8
# Calls are measured against their output limits once in this many steps.
_STEPS_A_MEASURE = 16
# A sequence whose drafts are read before the next step is planned saves about this share of its
# steps. The device then waits for the host, which pays only if the host's share is smaller.
_SAVED_BY_READING = 0.2


@dataclass(slots=True)
class _InFlight:
    """Who each of a step's draws is for: the last number is the index of a generation's first."""

    scored: list[tuple[Generation, range, int]] = field(default_factory=list)
    drawing: list[tuple[Generation, list[Sequence], int]] = field(default_factory=list)
    draws: PendingDraws | None = None
    # Whether it is read before the next step is planned.
    blocks_planning: bool = False
    timed_length: int | None = None


class Stepper:
    """Takes calls through steps. `turn_s` is the host's time that a step gives each call.

    `overlaps` says whether the device works while the host does, as a GPU does.
    """

    def __init__(
        self,
        scheduler: Scheduler[Generation],
        runner: Runner,
        turn_s: float,
        overlaps: bool,
        drafter: DraftStage | None = None,
    ) -> None:
        self.scheduler, self.runner, self._drafter = scheduler, runner, drafter
        self._turn_s, self._overlaps = turn_s, overlaps
        self.totals = Totals()
        self.calls: dict[OutputStream, RunningCall] = {}
        # The calls with prompts that have not begun, with work for the host, and with unsent news.
        self._feeding: dict[RunningCall, None] = {}
        self._working: dict[RunningCall, None] = {}
        self._with_news: dict[RunningCall, None] = {}
        self._in_flight = _InFlight()
        self._waiters: list[Waiter | None] = []
        self._moves: list[BeamMove] = []
        self._retries = self.spoilt_jobs = 0
        # When the last step was read, and the share of its time that was not spent waiting for it.
        self._read_at, self._host_share = 0.0, 1.0

    @property
    def busy(self) -> bool:
        """Whether a step could get anything done."""
        return self._in_flight.draws is not None or not all(
            call.is_paused or call.work.is_elsewhere for call in self.calls.values()
        )

    def add(self, call: RunningCall) -> None:
        self.calls[call.outputs], self._feeding[call] = call, None
        self._feed(call)
        self._wake()

    def attend_to(self, outputs: OutputStream) -> None:
        """Follows a change in a call: an abort, a reader that caught up, or work that ended."""
        if (call := self.calls.get(outputs)) is not None:
            call.update_pause()
            if outputs.is_aborted:
                self._end(call, RequestError("job", "it was cancelled"))
                self._wake()

    def fail_all(self, error: RequestError) -> None:
        """Fails every call. It leaves the scheduler and runner alone, which may be what broke."""
        for call in self.calls.values():
            call.work.cancel()
        wake([*self._waiters, *(outputs.post([], True, error) for outputs in self.calls)])

    def release_runner(self) -> None:
        """Lets the model's memory go. After this, it takes no more steps."""
        vars(self).pop("runner", None)
        self._drafter = None

    def step(self) -> None:
        """Runs one step. The one before is read during this one's forward pass, so that its tokens
        are known, to grammars and the like, by the time that this one's are drawn."""
        for call in list(self._feeding):
            self._feed(call)
        if self._in_flight.blocks_planning:
            self._record()
        self._work(list(self._working))
        step, began = self.scheduler.plan(), monotonic()
        try:
            while self._moves:
                self.runner.sampler.move_beams(self._moves.pop())
            drafts = self._draft(step) if step.drafts else None
            self.runner.forward(step.forward)
            self._work(self._record())
            if drafts:
                self._take_drafts(step, drafts)
            self._draw(step)
            if self._drafter:
                self._drafter.follow(step.forward)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._start_over()
        if not self._overlaps:
            self._observe(step.timed_length, monotonic() - began)
        if step.forward.token_ids:
            self.totals.steps += 1
            if self.totals.steps % _STEPS_A_MEASURE == 0:
                self._check_sizes()
        self._send_news()
        self._wake()

    def _feed(self, call: RunningCall) -> None:
        for request in () if call.is_paused else call.next_requests(self.scheduler.prefill_tokens):
            generation = _generation_for(call, request)
            call.generations[generation] = None
            self.scheduler.add(generation)
            self.totals.prompt_tokens += len(generation.prompt)
            self._begin(generation, generation.prepare_draws())
        if not call.unstarted:
            self._feeding.pop(call, None)

    def _start_over(self) -> None:
        """Half a step has run, so the cache is void. Computing it again gives the same tokens."""
        self._retries += 1
        log.warning("a step ran out of memory; every running job is computed again")
        self._in_flight, self._moves = _InFlight(), []
        running = [generation for generation in self.scheduler.groups if generation.running]
        self.runner.abandon_step()
        if self._drafter:
            self._drafter.abandon_step()
        self.scheduler.start_over()
        for generation in self.scheduler.groups:
            generation.forget_unread_draws()
            generation.forget_unread_scores()
        release_spare_memory()
        if self._retries >= _MOST_RETRIES and running:
            largest = max(running, key=lambda generation: generation.size * len(generation.prompt))
            problem = "it ran out of memory; lower GPU_MEMORY_UTILIZATION, or send a smaller job"
            self._end(largest.call, InternalError("worker", problem))

    def _draft(self, step: Step[Generation]) -> PendingDrafts | None:
        assert self._drafter and step.drafts
        draws = DrawPlan()
        for generation, sequence in step.lanes:
            generation.plan_lane(sequence, draws)
        return self._drafter.draft(step.drafts, draws)

    def _take_drafts(self, step: Step[Generation], drafts: PendingDrafts) -> None:
        """The step before has been read, so the host too knows where each draft begins."""
        for index, (generation, sequence) in enumerate(step.lanes):
            sequence.draft = drafts.tokens(index, len(generation.prompt) + len(sequence.output_ids))

    def _draw(self, step: Step[Generation]) -> None:
        plan, flight = DrawPlan(), _InFlight(blocks_planning=self._pays_to_read_first(step))
        flight.timed_length = step.timed_length
        for generation, positions, first_token in step.scored:
            if not generation.done:
                flight.scored.append((generation, positions, len(plan.configs)))
                generation.plan_scoring(positions, first_token, plan)
        for generation, ready in step.ready.items():
            call, first_draw = generation.call, len(plan.configs)
            if generation.is_held:
                # Its masks are late. A recurrent state cannot take back the token just computed.
                call.is_slow = True
                self.scheduler.evict(generation)
            elif not generation.done:
                try:
                    flight.drawing.append(
                        (generation, generation.plan_draws(ready, plan), first_draw)
                    )
                except Exception as error:
                    plan.drop_from(first_draw)
                    self._fail(call, error)
                # The host's selection leaves parents unknown, and slow masks cannot be hurried.
                if generation.selects_on_host or call.is_slow:
                    flight.blocks_planning = True
        if plan.configs:
            flight.draws = self.runner.sampler.launch(plan)
        self._in_flight = flight

    def _pays_to_read_first(self, step: Step[Generation]) -> bool:
        if not self._overlaps:
            return bool(step.drafting or step.lanes)
        running = self.scheduler.cache_manager.running
        return self._host_share * running < _SAVED_BY_READING * step.drafting

    def _read(self, draws: PendingDraws, timed_length: int | None) -> DrawResult:
        began, result, now = monotonic(), draws.result(), monotonic()
        if self._overlaps:
            self._observe(timed_length, now - self._read_at)
        self._host_share = (began - self._read_at) / max(now - self._read_at, 1e-9)
        self._read_at = now
        return result

    def _observe(self, length: int | None, seconds: float) -> None:
        if length is not None and (planner := self.scheduler.draft_planner):
            planner.policy.observe(length, seconds)

    def _record(self) -> Collection[RunningCall]:
        """Reads the step in flight. Returns the calls for which that has left work."""
        flight, self._in_flight = self._in_flight, _InFlight()
        if flight.draws is None:
            return ()
        result, working = self._read(flight.draws, flight.timed_length), {}
        for generation, positions, first_draw in flight.scored:
            if generation in (call := generation.call).generations:
                try:
                    generation.record_scoring(positions, first_draw, result)
                    if not generation.is_held:
                        self._follow_up(call, generation)
                except Exception as error:
                    self._fail(call, error)
        for generation, ready, first_draw in flight.drawing:
            if not generation.done:
                self._begin(generation, generation.record(ready, first_draw, result, self.totals))
                if generation.is_held:
                    working[generation.call] = True
        return working

    def _begin(self, generation: Generation, task: Iterator[None]) -> None:
        """Does a generation's task at once, or leaves it to the call's turn."""
        call = generation.call
        if call.takes_turns and not generation.done:
            call.work.add(generation, task)
            self._working[call] = None
            return
        try:
            for _ in task:
                pass
            if generation.ended or generation.done or generation.is_spoilt:
                self._follow_up(call, generation)
            elif call.stream:
                self._with_news[call] = None
        except Exception as error:
            self._fail(call, error)

    def _work(self, calls: Collection[RunningCall]) -> None:
        """Gives each call its turn."""
        sent = [
            call.work.send_elsewhere(call.outputs.notify)
            for call in calls
            if call.host_cost is HostCost.UNBOUNDED
        ]
        for call in calls:
            if call.host_cost is HostCost.BOUNDED:
                call.work.run(self._turn_s)
        if any(sent):
            await_elsewhere([*filter(None, sent)], self._turn_s)
        for call in [each for each in calls if each in self._working]:
            try:
                for generation in call.work.finished():
                    generation.forget_unread_draws()
                    self._follow_up(call, generation)
            except Exception as error:
                self._fail(call, error)
            call.update_pause()
            if not call.work.is_pending:
                self._working.pop(call, None)

    def _check_sizes(self) -> None:
        for call in [each for each in self.calls.values() if each.limits]:
            try:
                call.check_size()
            except RequestError as error:
                self._end(call, error)

    def _follow_up(self, call: RunningCall, generation: Generation) -> None:
        while generation.ended:
            self.scheduler.finish(generation, generation.ended.pop())
        if generation.deltas:
            call.keep(generation.deltas)
            generation.deltas = []
        if generation.done:
            self.scheduler.remove(generation)
            del call.generations[generation]
        elif generation.is_spoilt:
            log.warning("a job's logits were not finite; it is computed again with no drafts")
            generation.is_spoilt = False
            self.spoilt_jobs += 1
            self.scheduler.cache_manager.distrust(generation)
            self.scheduler.evict(generation)
            generation.forget_unread_draws()
        elif generation.selects_on_host and (move := generation.take_move()):
            self._moves.append(move)
        if not (call.generations or call.unstarted):
            self._end(call, None)
        elif call.stream:
            self._with_news[call] = None

    def _send_news(self) -> None:
        """Posts to the streams that are due, or to all if no step is to follow."""
        if not self._with_news:
            return
        now, is_last = monotonic(), not self.busy
        for call in [each for each in self._with_news if each.news_due <= now or is_last]:
            del self._with_news[call]
            try:
                if news := call.take_news():
                    call.news_due = now + call.outputs.interval_s
                    self._waiters.append(call.outputs.post(news, False))
                    call.update_pause()
            except Exception as error:
                self._fail(call, error)

    def _fail(self, call: RunningCall, cause: Exception) -> None:
        error = as_request_error(cause)
        # Its frames lead back to it, and would keep the whole call until a collection.
        cause.__traceback__ = None
        for generation in call.generations if isinstance(error, BrokenLogitsError) else ():
            self.scheduler.cache_manager.distrust(generation)
        self._end(call, error)

    def _end(self, call: RunningCall, error: RequestError | None) -> None:
        self._retries = 0
        call.work.cancel()
        call.unstarted.clear()
        for generation in call.generations:
            generation.done, generation.is_held = True, False
            self.scheduler.remove(generation)
        call.generations.clear()
        del self.calls[call.outputs]
        self._feeding.pop(call, None)
        self._working.pop(call, None)
        self._with_news.pop(call, None)
        self._waiters.append(call.outputs.post(call.answers, True, error))

    def _wake(self) -> None:
        if self._waiters:
            wake(self._waiters)
            self._waiters = []


def _generation_for(call: RunningCall, request: PreparedRequest) -> Generation:
    if request.params.use_beam_search and request.max_tokens:
        return BeamSearch(call, request, call.stream)
    return ParallelSampling(call, request, call.stream, SuffixGuesser)
