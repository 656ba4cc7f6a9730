"""Loading the engine."""

from __future__ import annotations

import gc
import logging
import sys
from typing import TYPE_CHECKING

from prong.engine.config import EngineConfig
from prong.engine.loading import Loading

if TYPE_CHECKING:
    from prong.engine.engine import Engine

logger = logging.getLogger(__name__)

# The event loop and the engine's thread take turns at the GIL. At Python's default, each could
# keep the other waiting for 5 ms, which is several steps of a small model.
_SWITCH_INTERVAL_S = 0.0005


def load_engine(config: EngineConfig) -> Engine:
    """Loads an engine, reading the model's files while torch is imported. Raises StartupError."""
    with Loading(config) as loading:
        with loading.phase("imports"):
            from prong.engine.engine import Engine
        return Engine(config, loading.finish())


def start_engine(config: EngineConfig) -> Engine:
    """Loads an engine in a process that is Prong's own, and tunes the interpreter for serving."""
    logger.info("Loading %s", config.model)
    # Set first, since the threads that load take turns too.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # Loading makes a million objects that live for good: no collection need ever walk them.
    gc.disable()
    try:
        engine = load_engine(config)
        gc.freeze()
    finally:
        gc.enable()
    return engine
