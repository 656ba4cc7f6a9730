"""Notices a dead or stalled engine, which neither RunPod's heartbeat nor an open port shows."""

from __future__ import annotations

import logging
import multiprocessing
import os
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from prong.engine.engine import Engine

logger = logging.getLogger(__name__)

# Far above any sound step, one that has to compile its kernels included.
STALL_LIMIT_S = {"cuda": 300.0, "cpu": 1800.0}


class Watchdog:
    """Tells whoever polls it when the engine has died, or is stuck in a step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stall_limit_s = STALL_LIMIT_S[engine.device_type]
        self._fault: str | None = None

    def find_fault(self) -> str | None:
        """Why the engine is lost, if it is. A fault stays, even if the step ends after all."""
        self._fault = self._fault or self._engine.failure
        if not self._fault and self._engine.stalled_for() > self._stall_limit_s:
            self._fault = f"stalled for over {self._stall_limit_s:g} s in one step"
        return self._fault


def abandon(fault: str) -> NoReturn:
    """Logs the fault and exits at once: an orderly exit would wait for the engine's thread."""
    logger.error("The engine is lost (%s); exiting so that RunPod replaces this worker", fault)
    exit_now(1)


def exit_now(status: int) -> NoReturn:
    for heartbeat in multiprocessing.active_children():
        heartbeat.kill()
    os._exit(status)
