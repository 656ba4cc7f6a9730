"""One step of the engine: schedule, run, record, with the device always a step ahead."""

import logging
from dataclasses import dataclass, field

from prong.engine.device.memory import is_out_of_memory, release_spare_memory
from prong.engine.errors import BrokenLogitsError, InternalError, RequestError, as_request_error
from prong.engine.execution.buffers import Capacity
from prong.engine.execution.runner import Runner
from prong.engine.plan import BeamMove, DrawPlan
from prong.engine.reply import Reply, Waiter, wake
from prong.engine.sampling.sampler import PendingDraws
from prong.engine.scheduling.residency import Residency
from prong.engine.scheduling.scheduler import Scheduler
from prong.engine.scheduling.side_cache import SideCache
from prong.engine.scheduling.spans import Ready, Step
from prong.engine.scheduling.states import States
from prong.engine.scheduling.window_pages import WindowPages
from prong.engine.search.beams import BeamSearch
from prong.engine.search.drafts import SuffixDrafter
from prong.engine.search.request import Request
from prong.engine.search.sampling import Sampling
from prong.engine.search.search import Search

log = logging.getLogger(__name__)

# Steps that may run out of memory, with no job ending between them, before one is given up.
_MOST_RETRIES = 8


@dataclass(slots=True)
class _InFlight:
    """Who each of a step's draws is for: the last number is the index of a search's first."""

    scored: list[tuple[Search, range, int]] = field(default_factory=list)
    drawing: list[tuple[Search, list[Ready], int]] = field(default_factory=list)
    draws: PendingDraws | None = None
    # Drafts and host-side selection leave lengths or parents unknown until the step is read.
    blocks_planning: bool = False


@dataclass
class Totals:
    steps: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


def residency_for(capacity: Capacity, prefix_caching: bool) -> Residency:
    """The host's accounts of a runner's cache, with the side cache that it has."""
    side: SideCache | None = States(capacity.states) if capacity.states else None
    if capacity.window_pages:
        side = WindowPages(capacity.window_pages, capacity.window, capacity.prefill_tokens)
    return Residency(capacity.pages, capacity.rows, prefix_caching, side)


class Stepper:
    def __init__(self, scheduler: Scheduler[Search], runner: Runner) -> None:
        self.scheduler, self.runner = scheduler, runner
        self.totals = Totals()
        self._replies: dict[Search, Reply] = {}
        self._searches: dict[Reply, Search] = {}
        self._in_flight = _InFlight()
        self._waiters: list[Waiter | None] = []
        self._moves: list[BeamMove] = []
        self._retries = 0

    @property
    def busy(self) -> bool:
        return bool(self._replies) or self._in_flight.draws is not None

    def add(self, request: Request, stream: bool, reply: Reply) -> None:
        search: Search
        if request.params.use_beam_search and request.max_tokens:
            search = BeamSearch(request, stream)
        else:
            search = Sampling(request, stream, SuffixDrafter)
        self._replies[search], self._searches[reply] = reply, search
        self.scheduler.add(search)
        self.totals.prompt_tokens += len(search.prompt)
        search.settle()
        self._follow_up(search)
        self._wake()

    def abort(self, reply: Reply) -> None:
        if (search := self._searches.get(reply)) is not None:
            self._end(search, RequestError("job", "it was cancelled"))
            self._wake()

    def fail_all(self, error: RequestError) -> None:
        """Touches nothing but the replies, since the rest may be what broke."""
        wake([*self._waiters, *(reply.post([], True, error) for reply in self._searches)])

    def release_runner(self) -> None:
        """After this, it takes no more steps."""
        vars(self).pop("runner", None)

    def step(self) -> None:
        """The step before is read while this one's forward pass runs, so that its tokens are
        known, to grammars and the like, by the time that this one's are drawn."""
        if self._in_flight.blocks_planning:
            self._record()
        step = self.scheduler.plan()
        try:
            while self._moves:
                self.runner.sampler.move_beams(self._moves.pop())
            self.runner.forward(step.forward)
            self._record()
            self._draw(step)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._start_over()
        self._wake()
        self.totals.steps += bool(step.forward.token_ids)
        self.totals.drafted_tokens += step.drafted

    def _start_over(self) -> None:
        """Half a step has run, so the cache is void. Computing it again gives the same tokens."""
        self._retries += 1
        log.warning("a step ran out of memory; every running job is computed again")
        self._in_flight, self._moves = _InFlight(), []
        running = [search for search in self._replies if search.running]
        self.runner.abandon_step()
        self.scheduler.start_over()
        for search in self._replies:
            search.forget_unread_draws()
        release_spare_memory()
        if self._retries >= _MOST_RETRIES and running:
            largest = max(running, key=lambda search: search.size * len(search.prompt))
            problem = "it ran out of memory; lower GPU_MEMORY_UTILIZATION, or send a smaller job"
            self._end(largest, InternalError("worker", problem))

    def _draw(self, step: Step[Search]) -> None:
        plan, flight = DrawPlan(), _InFlight(blocks_planning=step.drafted > 0)
        for search, positions, first_token in step.scored:
            if not search.done:
                flight.scored.append((search, positions, len(plan.rules)))
                search.plan_scoring(positions, first_token, plan)
        for search, ready in step.ready:
            if search.done:
                continue
            first_draw = len(plan.rules)
            try:
                flight.drawing.append((search, search.plan_draws(ready, plan), first_draw))
            except Exception as error:
                plan.drop_from(first_draw)
                self._fail(search, error)
            flight.blocks_planning |= search.selects_on_host
        if plan.rules:
            flight.draws = self.runner.sampler.launch(plan)
        self._in_flight = flight

    def _record(self) -> None:
        flight, self._in_flight = self._in_flight, _InFlight()
        if flight.draws is None:
            return
        result = flight.draws.result()
        for search, positions, first_draw in flight.scored:
            try:
                if not search.done:
                    search.record_scoring(positions, first_draw, result)
                    self._follow_up(search)
            except Exception as error:
                self._fail(search, error)
        for search, ready, first_draw in flight.drawing:
            try:
                if not search.done:
                    kept = search.record(ready, first_draw, result)
                    self.totals.generated_tokens += kept
                    self.totals.accepted_tokens += max(kept - len(ready), 0)
                    if search.news or search.ended or search.move:
                        self._follow_up(search)
            except Exception as error:
                self._fail(search, error)

    def _follow_up(self, search: Search) -> None:
        while search.ended:
            self.scheduler.finish(search, search.ended.pop())
        if search.done:
            self._end(search, None)
            return
        if search.move is not None:
            self._moves.append(search.move)
            search.move = None
        if search.news:
            self._waiters.append(self._replies[search].post(search.news, False))
            search.news = []

    def _fail(self, search: Search, error: Exception) -> None:
        error = as_request_error(error)
        if isinstance(error, BrokenLogitsError):
            self.scheduler.residency.distrust(search)
        self._end(search, error)

    def _end(self, search: Search, error: RequestError | None) -> None:
        search.done, self._retries = True, 0
        self.scheduler.remove(search)
        reply = self._replies.pop(search)
        del self._searches[reply]
        self._waiters.append(reply.post(search.news, True, error))

    def _wake(self) -> None:
        if self._waiters:
            wake(self._waiters)
            self._waiters = []
