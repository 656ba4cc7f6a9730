"""Work that a worker or server leaves for the first lull after its first jobs."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prong.engine.engine import Engine

# Under RunPod's default idle timeout of 5 s, and over the gap between a client's calls in a loop.
LULL_S = 1.0


def load_tower_in_a_lull(engine: Engine) -> None:
    """Spares the first image its wait. Jobs that ran beside the load would be slowed by it."""

    if (vision := engine.vision) is None:
        return

    def watch() -> None:
        wait_for_lull(engine)
        vision.load_ahead()

    threading.Thread(target=watch, name="prong-lull", daemon=True).start()


def wait_for_lull(engine: Engine) -> None:
    """Returns once the engine has run a job, and has then had none for `LULL_S`."""
    steps = 0
    while True:
        time.sleep(LULL_S)
        before, now = steps, engine.stats()
        steps, jobs = now.steps, now.running_jobs + now.waiting_jobs + now.arriving_jobs
        if 0 < steps == before and not jobs:
            return
