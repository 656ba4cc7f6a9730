"""Runs a case on a host-only worker, beside a neighbour's stream, and says what it cost."""

import gc
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from benchmarks.launch import ON_LOOPBACK, Launched
from benchmarks.limits import SHARED_STEP
from benchmarks.limits.calls import Call, HttpCall, QueueCall
from benchmarks.limits.cases import CACHE_TOKENS, CONTEXT, Factors, build
from benchmarks.limits.memory import Family
from benchmarks.loopback import LoopbackQueue
from benchmarks.shapes import SHAPES

SHAPE = replace(SHAPES["tiny"], layers=1, context=CONTEXT)
TARGET_MB, TARGET_MS = 300, 100
_CAP_MB = 2000
_POLL_S, _QUIET_S, _RECOVERY_S, _START_S = 0.05, 0.25, 5, 60
# A step takes at least 2 ms, so this outlasts any case.
_NEIGHBOUR = {"max_tokens": CONTEXT - 100, "stream": "read"}
# With a structure, so that preparing it takes one of the threads that other calls use.
_LATECOMER = {"regex": 20, "max_tokens": 1}
# The grammar compiler, the checker and the chat template each cost something once.
_WARM_UP = {"route": "chat", "words": 8, "schema": 1, "logprobs": 1, "max_tokens": 64}


@dataclass
class Result:
    outcome: str = "answered"  # or refused, failed, running
    error: str = ""
    added_mb: float = 0
    gap_ms: float = 0
    refusal_ms: float = 0
    latecomer_ms: float = 0
    # Why the worker cannot be used again.
    fault: str = ""

    def misses(self) -> list[str]:
        is_refused = self.outcome == "refused"
        missed = {
            "memory": self.added_mb > TARGET_MB,
            "stall": self.gap_ms > TARGET_MS,
            "slow refusal": self.refusal_ms > TARGET_MS,
            "no name": is_refused and not re.match(r"(?!worker:|engine:)\S+: ", self.error),
            self.fault: bool(self.fault),
        }
        return [name for name, is_missed in missed.items() if is_missed]


class Worker(ExitStack):
    """A host-only server or queue worker. It loads in the background until its first use."""

    def __init__(self, via: str, model: Path, vocab: int) -> None:
        super().__init__()
        self._via, self._vocab = via, vocab
        self._queue = self.enter_context(LoopbackQueue()) if via == "queue" else None
        settings = self._queue.environment() if self._queue else ON_LOOPBACK
        settings = settings | {
            "MODEL_NAME": str(model),
            "KV_CACHE_TOKENS": str(CACHE_TOKENS),
            "MAX_NUM_BATCHED_TOKENS": "8192",
            "OMP_NUM_THREADS": "1",
        }
        arguments = ["-m", "benchmarks.host_only", *([] if self._queue else ["serve"])]
        self._launched = self.enter_context(Launched(*arguments, **settings))
        self._family = Family(self._launched.process.pid)
        self._address = ""
        self._fresh_mb: float | None = None

    def kept_mb(self) -> float:
        """What earlier cases left resident, which a later one can use unseen."""
        if self._fresh_mb is None:
            self._warm_up()
            self._fresh_mb = self._family.reset_peak()
        return self._family.reset_peak() - self._fresh_mb

    def run(self, case: Factors, body: bytes | None, seconds: float) -> Result:
        """With no body, only the neighbour runs."""
        self.kept_mb()
        neighbour = self._send_small(_NEIGHBOUR)
        if not self._watch(lambda: len(neighbour.arrivals) > 5, _START_S):
            raise RuntimeError(f"the neighbour did not start:\n{self._launched.log()}")
        gc.disable()
        try:
            return self._measure(neighbour, case, body, max(seconds, case.get("seconds", 0)))
        finally:
            gc.enable()

    def _measure(self, neighbour: Call, case: Factors, body: bytes | None, cap_s: float) -> Result:
        result, logged = Result(), len(self._launched.log())
        self._family.reset_peak()
        calls = self._send_together(case, body) if body else []
        began, latecomers = time.monotonic(), []
        if case.get("latecomer"):
            self._watch(lambda: False, cap_s / 4)
            asked_at, latecomers = time.monotonic(), [self._send_small(_LATECOMER)]

        def have_ended() -> bool:
            return bool(calls) and all(call.seconds is not None for call in calls + latecomers)

        if not self._watch(have_ended, began + cap_s - time.monotonic()):
            result.outcome = "running"
        if failed := next((call for call in calls if call.error), None):
            has_run = SHARED_STEP in self._launched.log()[logged:]
            result.outcome, result.error = "failed" if has_run else "refused", failed.error or ""
            result.refusal_ms = 0 if has_run else 1000 * (failed.seconds or 0)
        for call in latecomers:
            result.latecomer_ms = 1000 * (min([*call.arrivals, time.monotonic()]) - asked_at)
        for call in calls + latecomers:
            call.leave()

        # Dropping a call can stall the neighbour too.
        settled_at = time.monotonic() + _QUIET_S
        recovers = self._watch(lambda: neighbour.arrivals[-1] > settled_at, _RECOVERY_S)
        times = [began, *(at for at in neighbour.arrivals if at > began), time.monotonic()]
        result.gap_ms = 1000 * max(later - earlier for earlier, later in pairwise(times))
        neighbour.leave()
        recovers = recovers and self._goes_idle()
        result.added_mb = self._family.added_mb()
        if result.added_mb > _CAP_MB:
            result.fault = "killed at the memory cap"
        elif self._launched.process.poll() is not None:
            result.fault = "the worker died"
        elif not recovers:
            result.fault = "killed for staying busy"
        return result

    def _warm_up(self) -> None:
        if self._queue:
            self._launched.wait_for_worker()
        else:
            self._address = self._launched.wait_for_server()
        self._family.reset_peak()
        call = self._send_small(_WARM_UP)
        if not self._watch(lambda: call.seconds is not None, _START_S) or call.error:
            raise RuntimeError(f"the first call failed: {call.error}\n{self._launched.log()}")
        call.leave()

    def _send(self, case: Factors, body: bytes) -> Call:
        if self._queue:
            return QueueCall(self._queue, case, body)
        return HttpCall(self._address, case, body)

    def _send_small(self, factors: Factors) -> Call:
        case = {"via": self._via, "route": "completions"} | factors
        return self._send(case, build(case, self._vocab) or b"")

    def _send_together(self, case: Factors, body: bytes) -> list[Call]:
        if self._queue:
            self._queue.headers_may_leave.clear()
        calls = [self._send(case, body) for _ in range(case.get("calls", 1))]
        if self._queue:
            # The queue copies a job into its reply, which must not count as a stall.
            time.sleep(_QUIET_S)
            self._queue.headers_may_leave.set()
        return calls

    def _watch(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Waits for the condition, but not past the memory cap or the worker's end."""
        deadline = time.monotonic() + seconds
        while not condition():
            is_lost = self._family.added_mb() > _CAP_MB or self._launched.process.poll() is not None
            if is_lost or time.monotonic() > deadline:
                return False
            time.sleep(_POLL_S)
        return True

    def _goes_idle(self) -> bool:
        """A worker that uses no CPU time has stopped growing too."""
        for _ in range(round(_RECOVERY_S / _QUIET_S)):
            before, until = self._family.cpu_seconds(), time.monotonic() + _QUIET_S
            if not self._watch(lambda: time.monotonic() > until, _RECOVERY_S):  # noqa: B023
                return False
            if self._family.cpu_seconds() - before < _QUIET_S / 10:
                return True
        return False
