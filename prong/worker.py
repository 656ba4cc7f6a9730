"""The worker's life: load, take jobs, and exit when told to or when the engine fails."""

from __future__ import annotations

import importlib
import logging
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn

from prong.handler import make_handler
from prong.settings import Settings
from prong.startup import start_engine

if TYPE_CHECKING:
    from prong.engine.engine import Engine

logger = logging.getLogger(__name__)

# Far above any sound step, one that has to compile its kernels included.
STALL_LIMIT_S = {"cuda": 300.0, "cpu": 1800.0}


def run_worker(settings: Settings, *, through_queue: bool) -> None:
    """Without `through_queue` it runs the SDK's test server, which reads its own flags."""
    config = settings.engine_config(on_platform=through_queue)
    # The SDK reads this on import, and by default logs every answer.
    os.environ.setdefault("RUNPOD_LOG_LEVEL", "INFO")
    with ThreadPoolExecutor(max_workers=1) as background:
        # The import takes over a second, nearly all of it asleep.
        importing = background.submit(importlib.import_module, "prong.sdk")
        engine = start_engine(config)
    watchdog = _Watchdog(engine)
    handler = make_handler(engine, through_queue=through_queue)
    importing.result().run(handler, settings.max_concurrency, watchdog.find_fault)
    if fault := watchdog.find_fault():
        _abandon(fault)
    engine.close()


class _Watchdog:
    """The SDK's heartbeat goes on whatever happens to the engine, so the worker must notice."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stall_limit_s = STALL_LIMIT_S[engine.device_type]
        self._fault: str | None = None

    def find_fault(self) -> str | None:
        """Once found, a fault stays, even if the step ends after all."""
        self._fault = self._fault or self._engine.failure
        if not self._fault and self._engine.stalled_for() > self._stall_limit_s:
            self._fault = f"stalled for over {self._stall_limit_s:g} s in one step"
        return self._fault


def _abandon(fault: str) -> NoReturn:
    """An orderly exit would wait for the engine's thread and its device."""
    logger.error("The engine is lost (%s); exiting so that RunPod replaces this worker", fault)
    for heartbeat in multiprocessing.active_children():
        heartbeat.kill()
    os._exit(1)
