"""`/metrics`: the one home of prometheus-client."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from prong.engine.engine import Engine

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# Fields of the engine's statistics.
_COUNTERS = {
    "steps": "Forward passes.",
    "prompt_tokens": "Prompt tokens, cached or not.",
    "cached_prompt_tokens": "Prompt tokens found in the cache.",
    "generated_tokens": "Generated tokens.",
    "drafted_tokens": "Tokens guessed by speculation.",
    "accepted_tokens": "Guessed tokens that were kept.",
    "preemptions": "Times that work was put back to make room in the cache.",
}
_GAUGES = {
    "running_jobs": "Jobs with a sequence on the device.",
    "waiting_jobs": "Jobs that wait for room.",
    "held_pages": "Cache pages in use.",
    "total_pages": "Cache pages.",
}


class Metrics:
    """The server's Prometheus metrics: its calls, and the engine's statistics."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self._requests = Counter(
            "prong_requests", "Calls that ended.", ["route", "status"], registry=registry
        )
        self._durations = Histogram(
            "prong_request_seconds", "A whole call.", ["route"], buckets=_SECONDS, registry=registry
        )
        self._first_chunks = Histogram(
            "prong_first_chunk_seconds",
            "From a call to its stream's first chunk.",
            buckets=_SECONDS,
            registry=registry,
        )

    def watch(self, engine: Engine) -> None:
        self._registry.register(_EngineCollector(engine))

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._durations.labels(route).observe(seconds)

    def count_first_chunk(self, seconds: float) -> None:
        self._first_chunks.observe(seconds)

    def page(self) -> bytes:
        return generate_latest(self._registry)


def engine_page(engine: Engine) -> bytes:
    """The engine's metrics alone, for a worker that has no server."""
    return generate_latest(_EngineCollector(engine))


class _EngineCollector(Collector):
    """Reads the engine when asked, so that a step pays nothing for it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for family, fields in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, meaning in fields.items():
                yield family(f"prong_{name}", meaning, getattr(stats, name))
