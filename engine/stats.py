"""The engine's counters and gauges."""

from dataclasses import dataclass


@dataclass
class Totals:
    """Counts since the engine started."""

    steps: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class EngineStats(Totals):
    """The totals, and the engine's load now. A call is one job, however many prompts it has."""

    running_jobs: int = 0
    waiting_jobs: int = 0
    # Submitted during the current step, and so not yet seen by the scheduler.
    arriving_jobs: int = 0
    free_rows: int = 0
    # Of the rows or of the cache, whichever is scarcer.
    free_share: float = 1.0
    held_pages: int = 0
    total_pages: int = 0
    cached_prompt_tokens: int = 0
    preemptions: int = 0
