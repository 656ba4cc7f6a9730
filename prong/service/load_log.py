"""The line on throughput and the cache that a busy worker or server logs now and then."""

from __future__ import annotations

import logging
import threading
import time
from typing import TYPE_CHECKING

from prong.engine.stats import EngineStats

if TYPE_CHECKING:
    from prong.engine.engine import Engine

logger = logging.getLogger("prong.load")

INTERVAL_S = 10.0


def start_load_log(engine: Engine) -> None:
    """Logs for as long as the process lives, from a thread: a busy event loop cannot delay it."""
    threading.Thread(target=_watch, args=(engine,), name="prong-load-log", daemon=True).start()


def _watch(engine: Engine) -> None:
    before, began = engine.stats(), time.monotonic()
    while True:
        time.sleep(INTERVAL_S)
        now, ended = engine.stats(), time.monotonic()
        if line := load_line(before, now, ended - began):
            logger.info(line)
        before, began = now, ended


def load_line(before: EngineStats, now: EngineStats, seconds: float) -> str | None:
    """The rates between two readings, and the load at the second. None if the engine was idle."""
    if now.steps == before.steps and not now.running_jobs + now.waiting_jobs:
        return None
    prompt = now.prompt_tokens - before.prompt_tokens
    cached = now.cached_prompt_tokens - before.cached_prompt_tokens
    output = now.generated_tokens - before.generated_tokens
    return (
        f"prompt_tokens={prompt / seconds:.1f}/s cached_tokens={cached / seconds:.1f}/s "
        f"output_tokens={output / seconds:.1f}/s "
        f"running={now.running_jobs} waiting={now.waiting_jobs} "
        f"cache_used={now.held_pages / max(now.total_pages, 1):.1%} "
        f"preemptions={now.preemptions - before.preemptions}"
    )
