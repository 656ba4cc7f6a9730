"""One step of the engine: schedule, run, record, with the device always a step ahead."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import cast

from prong.engine.device.memory import is_out_of_memory, release_spare_memory
from prong.engine.errors import BrokenLogitsError, InternalError, RequestError, as_request_error
from prong.engine.execution.buffers import Capacity
from prong.engine.execution.runner import Runner
from prong.engine.output_stream import Reply, Waiter, wake
from prong.engine.plan import BeamMove, DrawPlan
from prong.engine.sampling.sampler import PendingDraws
from prong.engine.scheduling.batch_builder import Ready, Step
from prong.engine.scheduling.cache_group import SideCache
from prong.engine.scheduling.kv_cache_manager import Residency
from prong.engine.scheduling.recurrent_states import States
from prong.engine.scheduling.scheduler import Scheduler
from prong.engine.scheduling.sliding_window import WindowPages
from prong.engine.search.beams import BeamSearch
from prong.engine.search.call import RunningCall
from prong.engine.search.drafts import SuffixDrafter
from prong.engine.search.generation import Search
from prong.engine.search.host_work import MAX_TURN_S
from prong.engine.search.parallel_sampling import Sampling
from prong.engine.search.prepared_request import HostCost, Request
from prong.engine.stats import Totals

log = logging.getLogger(__name__)

# Steps that may run out of memory, with no job ending between them, before one is given up.
_MOST_RETRIES = 8
# Calls are measured against their output limits once in this many steps.
_STEPS_A_MEASURE = 16


@dataclass(slots=True)
class _InFlight:
    """Who each of a step's draws is for: the last number is the index of a search's first."""

    scored: list[tuple[Search, range, int]] = field(default_factory=list)
    drawing: list[tuple[Search, list[Ready], int]] = field(default_factory=list)
    draws: PendingDraws | None = None
    # Drafts and host-side selection leave lengths or parents unknown until the step is read.
    blocks_planning: bool = False


def residency_for(capacity: Capacity, prefix_caching: bool) -> Residency:
    """The host's accounts of a runner's cache, with the side cache that it has."""
    side: SideCache | None = States(capacity.states) if capacity.states else None
    if capacity.window_pages:
        side = WindowPages(capacity.window_pages, capacity.window, capacity.prefill_tokens)
    return Residency(capacity.pages, capacity.rows, prefix_caching, side)


class Stepper:
    """Takes calls through steps. `turn_s` is the host's time that a step gives each call."""

    def __init__(
        self, scheduler: Scheduler[Search], runner: Runner, turn_s: float = MAX_TURN_S
    ) -> None:
        self.scheduler, self.runner, self._turn_s = scheduler, runner, turn_s
        self.totals = Totals()
        self.calls: dict[Reply, RunningCall] = {}
        # The calls with prompts that have not begun, and those with work for the host.
        self._feeding: dict[RunningCall, None] = {}
        self._working: dict[RunningCall, None] = {}
        self._in_flight = _InFlight()
        self._waiters: list[Waiter | None] = []
        self._moves: list[BeamMove] = []
        self._retries = 0

    @property
    def busy(self) -> bool:
        """Whether a step could get anything done."""
        return self._in_flight.draws is not None or not all(
            call.is_paused or call.work.is_elsewhere for call in self.calls.values()
        )

    def add(self, call: RunningCall) -> None:
        self.calls[call.reply], self._feeding[call] = call, None
        self._feed(call)
        self._wake()

    def attend_to(self, reply: Reply) -> None:
        """For a call that was aborted, or whose reader has caught up."""
        if (call := self.calls.get(reply)) is not None:
            call.is_paused = reply.is_behind
            if reply.is_aborted:
                self._end(call, RequestError("job", "it was cancelled"))
                self._wake()

    def fail_all(self, error: RequestError) -> None:
        """Touches nothing but the replies, since the rest may be what broke."""
        for call in self.calls.values():
            call.work.cancel()
        wake([*self._waiters, *(reply.post([], True, error) for reply in self.calls)])

    def release_runner(self) -> None:
        """After this, it takes no more steps."""
        vars(self).pop("runner", None)

    def step(self) -> None:
        """The step before is read while this one's forward pass runs, so that its tokens are
        known, to grammars and the like, by the time that this one's are drawn."""
        for call in list(self._feeding):
            self._feed(call)
        if self._in_flight.blocks_planning:
            self._record()
        self._work(list(self._working))
        step = self.scheduler.plan()
        try:
            while self._moves:
                self.runner.sampler.move_beams(self._moves.pop())
            self.runner.forward(step.forward)
            self._work(self._record())
            self._draw(step)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._start_over()
        if step.forward.token_ids:
            self.totals.steps += 1
            self.totals.drafted_tokens += step.drafted
            if self.totals.steps % _STEPS_A_MEASURE == 0:
                self._check_sizes()
        self._wake()

    def _feed(self, call: RunningCall) -> None:
        for request in () if call.is_paused else call.next_requests(self.scheduler.prefill_tokens):
            search = _search_for(call, request)
            call.searches[search] = None
            self.scheduler.add(search)
            self.totals.prompt_tokens += len(search.prompt)
            self._begin(call, search, search.prepare_draws())
        if not call.unstarted:
            self._feeding.pop(call, None)

    def _start_over(self) -> None:
        """Half a step has run, so the cache is void. Computing it again gives the same tokens."""
        self._retries += 1
        log.warning("a step ran out of memory; every running job is computed again")
        self._in_flight, self._moves = _InFlight(), []
        running = [search for search in self.scheduler.groups if search.running]
        self.runner.abandon_step()
        self.scheduler.start_over()
        for search in self.scheduler.groups:
            search.forget_unread_draws()
            search.forget_unread_scores()
        release_spare_memory()
        if self._retries >= _MOST_RETRIES and running:
            largest = max(running, key=lambda search: search.size * len(search.prompt))
            problem = "it ran out of memory; lower GPU_MEMORY_UTILIZATION, or send a smaller job"
            self._end(_call_of(largest), InternalError("worker", problem))

    def _draw(self, step: Step[Search]) -> None:
        plan, flight = DrawPlan(), _InFlight(blocks_planning=step.drafted > 0)
        for search, positions, first_token in step.scored:
            if not search.done:
                flight.scored.append((search, positions, len(plan.rules)))
                search.plan_scoring(positions, first_token, plan)
        for search, ready in step.ready:
            call, first_draw = _call_of(search), len(plan.rules)
            if search.is_held:
                # Its masks are late. A recurrent state cannot take back the token just computed.
                call.is_slow = True
                self.scheduler.evict(search)
            elif not search.done:
                try:
                    flight.drawing.append((search, search.plan_draws(ready, plan), first_draw))
                except Exception as error:
                    plan.drop_from(first_draw)
                    self._fail(call, error)
                flight.blocks_planning |= search.selects_on_host or call.is_slow
        if plan.rules:
            flight.draws = self.runner.sampler.launch(plan)
        self._in_flight = flight

    def _record(self) -> Iterable[RunningCall]:
        """Reads the step in flight. Returns the calls for which that has left work."""
        flight, self._in_flight = self._in_flight, _InFlight()
        if flight.draws is None:
            return ()
        result, working = flight.draws.result(), {}
        for search, positions, first_draw in flight.scored:
            if search in (call := _call_of(search)).searches:
                try:
                    search.record_scoring(positions, first_draw, result)
                    if not search.is_held:
                        self._follow_up(call, search)
                except Exception as error:
                    self._fail(call, error)
        for search, ready, first_draw in flight.drawing:
            if not search.done:
                call = _call_of(search)
                self._begin(call, search, search.record(ready, first_draw, result, self.totals))
                if search.is_held:
                    working[call] = True
        return working

    def _begin(self, call: RunningCall, search: Search, task: Iterator[None]) -> None:
        """Does a task of the search's at once, or leaves it to the call's turn."""
        if call.host_cost is not HostCost.SLIGHT and not search.done:
            call.work.add(search, task)
            self._working[call] = None
            return
        try:
            for _ in task:
                pass
            if search.news or search.ended:
                self._follow_up(call, search)
        except Exception as error:
            self._fail(call, error)

    def _work(self, calls: Iterable[RunningCall]) -> None:
        """Gives each call its turn."""
        sent = [
            call.work.send_elsewhere(call.reply.notify)
            for call in calls
            if call.host_cost is HostCost.UNBOUNDED
        ]
        for call in calls:
            if call.host_cost is HostCost.BOUNDED:
                call.work.run(self._turn_s)
        if any(sent):
            wait(filter(None, sent), self._turn_s)
        for call in [each for each in calls if each in self._working]:
            try:
                for search in call.work.finished():
                    search.forget_unread_draws()
                    self._follow_up(call, search)
            except Exception as error:
                self._fail(call, error)
            if not call.work.is_pending:
                self._working.pop(call, None)

    def _check_sizes(self) -> None:
        for call in [each for each in self.calls.values() if each.limits]:
            try:
                call.check_size()
            except RequestError as error:
                self._end(call, error)

    def _follow_up(self, call: RunningCall, search: Search) -> None:
        while search.ended:
            self.scheduler.finish(search, search.ended.pop())
        news, search.news = search.news, []
        if search.done:
            self.scheduler.remove(search)
            del call.searches[search]
        elif search.selects_on_host and (move := search.take_move()):
            self._moves.append(move)
        if not (call.searches or call.unstarted):
            call.answers += news
            self._end(call, None)
        elif not call.stream:
            call.keep(news)
        elif news:
            self._waiters.append(call.reply.post(news, False))
            call.is_paused = call.reply.is_behind

    def _fail(self, call: RunningCall, error: Exception) -> None:
        error = as_request_error(error)
        for search in call.searches if isinstance(error, BrokenLogitsError) else ():
            self.scheduler.residency.distrust(search)
        self._end(call, error)

    def _end(self, call: RunningCall, error: RequestError | None) -> None:
        self._retries = 0
        call.work.cancel()
        call.unstarted.clear()
        for search in call.searches:
            search.done, search.is_held = True, False
            self.scheduler.remove(search)
        call.searches.clear()
        del self.calls[call.reply]
        self._feeding.pop(call, None)
        self._working.pop(call, None)
        self._waiters.append(call.reply.post(call.answers, True, error))

    def _wake(self) -> None:
        if self._waiters:
            wake(self._waiters)
            self._waiters = []


def _search_for(call: RunningCall, request: Request) -> Search:
    if request.params.use_beam_search and request.max_tokens:
        return BeamSearch(call, request, call.stream)
    return Sampling(call, request, call.stream, SuffixDrafter)


def _call_of(search: Search) -> RunningCall:
    return cast(RunningCall, search.call)
