"""How many jobs to ask RunPod for. Its autoscaler sees only those that stay in its queue."""

from __future__ import annotations

from typing import TYPE_CHECKING

from prong.service.tally import Tally

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.stats import EngineStats

# What an idle worker asks for. A job's size is unknown until it has been taken.
_FIRST_JOBS = 16


class Intake:
    """Sizes each poll by the engine's room, less the jobs that are still on their way to it."""

    def __init__(self, engine: Engine, max_jobs: int) -> None:
        self._engine, self._max_jobs = engine, max_jobs
        # The jobs that the engine does not know of yet.
        self.preparing = Tally()

    def jobs_wanted(self, held: int) -> int:
        """How many jobs to ask for. `held` counts all here, even those with only posts left."""
        stats = self._engine.stats()
        if stats.waiting_jobs:
            return 0
        unstarted = self.preparing.count + stats.arriving_jobs
        return max(min(self._max_jobs - held, _room(stats) - unstarted), 0)


def _room(stats: EngineStats) -> int:
    """How many more jobs would fit if they were like the running ones, which may at most double.

    At least one, since the scheduler makes room for a small job beside a wide one.
    """
    room = min(max(stats.running_jobs, _FIRST_JOBS), stats.free_rows)
    if stats.running_jobs and stats.free_share < 1:
        room = min(room, int(stats.running_jobs * stats.free_share / (1 - stats.free_share)))
    return max(room, 1)
