"""Loading the engine in a process that is Prong's own."""

from __future__ import annotations

import gc
import sys
from typing import TYPE_CHECKING

from prong.engine.config import EngineConfig

if TYPE_CHECKING:
    from prong.engine.engine import Engine

# The event loop and the engine's thread take turns at the GIL. At Python's default, each could
# keep the other waiting for 5 ms, which is several steps of a small model.
_SWITCH_INTERVAL_S = 0.0005


def start_engine(config: EngineConfig) -> Engine:
    """Also tunes the whole interpreter for serving. Raises StartupError."""
    # Loading makes a million objects that live for good: no collection need ever walk them.
    gc.disable()
    try:
        from prong.engine.engine import Engine

        engine = Engine(config)
        gc.freeze()
    finally:
        gc.enable()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    return engine
