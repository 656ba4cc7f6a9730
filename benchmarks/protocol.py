"""What the benchmark and its child processes agree on, so that every system is timed alike.

A child gets a `Plan` as its one argument, and prints its figures among whatever else it logs.
"""

import itertools
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import orjson

from benchmarks.workloads import WORKLOADS, Job, Workload

Figures = dict[str, Any]
MARK = "FIGURES "
BEGUN_MARK = "BEGUN "
COLD_START = "cold_start"
# After the name of a workload that ran with the default, speculation on.
SPECULATING = "+speculation"
# This device runs kernels on the CPU, and has no clock.
VIRTUAL_GPU = "Virtual GPU"


@dataclass(frozen=True)
class Plan:
    model: str
    names: list[str]
    seed: int
    scale: float
    repeats: int
    # The one of `benchmarks.features` whose workloads are named, if any.
    feature: str = ""
    # When the child was launched, by the monotonic clock, which all processes share.
    launched: float = 0.0

    @classmethod
    def from_arguments(cls) -> Self:
        return cls(**orjson.loads(sys.argv[1]))

    def as_argument(self) -> str:
        """For a child that is launched now."""
        return orjson.dumps(replace(self, launched=time.monotonic())).decode()

    def workloads(self, among: Mapping[str, Workload] = WORKLOADS) -> dict[str, Workload]:
        names = filter(among.__contains__, self.names)
        return {name: among[name].varied(self.seed, self.scale) for name in names}


@dataclass
class Trace:
    """One job as its caller saw it: when it was sent, and when each chunk came."""

    times: list[float] = field(default_factory=lambda: [time.perf_counter()])
    tokens: int = 0

    def chunk_arrived(self) -> None:
        self.times.append(time.perf_counter())


class Outcome(NamedTuple):
    """One run of a workload."""

    traces: Sequence[Trace]
    # Guesses that were right, and so tokens that took no step of their own.
    accepted_tokens: int = 0


def as_json(results: Figures) -> bytes:
    return orjson.dumps(results, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def announce(name: str) -> None:
    """Says what is under way, so that a crash or a hang can be laid at its door."""
    _send(BEGUN_MARK, name)


def report(name: str, figures: Figures) -> None:
    _send(MARK, {name: figures})


def _send(mark: str, value: object) -> None:
    # In one write, since other processes share the stream.
    print(f"{mark}{orjson.dumps(value).decode()}\n", end="", flush=True)


def report_cold_start(plan: Plan) -> None:
    report(COLD_START, {"seconds": time.monotonic() - plan.launched})


def report_workloads(
    plan: Plan,
    run: Callable[[Workload, list[Job]], Outcome],
    suffix: str = "",
    among: Mapping[str, Workload] = WORKLOADS,
) -> None:
    """The fastest of several runs on fresh prompts; the first also warms up."""
    for name, workload in plan.workloads(among).items():
        runs = []
        for attempt in range(plan.repeats):
            announce(name + suffix)
            jobs = workload.inputs(f"{name}{attempt}")
            start = time.perf_counter()
            outcome = run(workload, jobs)
            runs.append((time.perf_counter() - start, outcome))
            tokens = sum(trace.tokens for trace in outcome.traces)
            asked = workload.width * sum(job["sampling_params"]["max_tokens"] for job in jobs)
            # Finished beams with equal text count once.
            if tokens != asked and not workload.uses_beams:
                raise RuntimeError(f"{name} asked for {asked} tokens and got {tokens}")
        seconds, outcome = min(runs, key=lambda timed: timed[0])
        figures = {"seconds": seconds, "runs": [took for took, _ in runs], "tokens": tokens}
        report(name + suffix, figures | (_stream_figures(outcome) if workload.stream else {}))


def _stream_figures(outcome: Outcome) -> Figures:
    return latencies(outcome.traces) | {
        "jobs": len(outcome.traces),
        "accepted_tokens": outcome.accepted_tokens,
        "decode_seconds": sum(trace.times[-1] - trace.times[1] for trace in outcome.traces),
    }


def latencies(traces: Sequence[Trace]) -> Figures:
    """A chunk of several tokens counts as one gap, so that merging them hides no stall."""
    gaps = [[b - a for a, b in itertools.pairwise(trace.times)] for trace in traces]
    samples = {
        "first_token_ms": [job[0] for job in gaps],
        "inter_token_ms": [gap for job in gaps for gap in job[1:]],
    }
    return {name: _percentiles(sorted(each)) for name, each in samples.items() if each}


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1000 * seconds[math.ceil(p * len(seconds) / 100) - 1] for p in (50, 99)}
