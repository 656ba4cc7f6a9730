"""Loading the engine."""

from __future__ import annotations

import gc
import inspect
import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from prong.engine.config import EngineConfig
from prong.engine.device.head_start import torch_folder
from prong.engine.loading import Loading
from prong.service.deferred_imports import deferring

if TYPE_CHECKING:
    from prong.engine.engine import Engine

logger = logging.getLogger(__name__)

# The event loop and the engine's thread take turns at the GIL. At Python's default, each could
# keep the other waiting for 5 ms, which is several steps of a small model.
_SWITCH_INTERVAL_S = 0.0005
# A step's objects die by their counts, so at Python's 700 the collector walks them in vain.
_COLLECTOR_THRESHOLDS = (50_000, 20, 100)
# A quarter of torch's import. It serves tracing and compiling, which Prong's families never do.
_TORCH_UNUSED = ("torch._meta_registrations", "torch.export")


def load_engine(config: EngineConfig) -> Engine:
    """Loads an engine, reading the model's files while torch is imported. Raises StartupError."""
    with Loading(config) as loading:
        return _finish(config, loading)


def start_engine(config: EngineConfig, meanwhile: Callable[[], object] = tuple) -> Engine:
    """Loads an engine in a process that is Prong's own, and tunes the interpreter for serving.

    `meanwhile` runs on a thread while the weights are copied, and its errors are dropped.
    """
    logger.info("Loading %s", config.model)
    # Set first, since the threads that load take turns too.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # Loading makes a million objects that live for good: no collection need ever walk them.
    gc.disable()
    try:
        with Loading(config, meanwhile) as loading:
            # The operator's processors may use any of torch. The fallback has imported it by now.
            with loading.phase("torch"):
                import_torch(whole=bool(config.logits_processors))
            engine = _finish(config, loading)
        gc.freeze()
        gc.set_threshold(*_COLLECTOR_THRESHOLDS)
    finally:
        gc.enable()
    return engine


def import_torch(whole: bool) -> None:
    """Unless `whole`, meta tensors then have only the operations that are written in C++."""
    # torch 2.11 asks `inspect` for this file's module. Untold, that resolves every module's path.
    inspect.modulesbyfile[str(torch_folder() / "utils/_debug_mode.py")] = "torch.utils._debug_mode"
    with deferring(*(() if whole else _TORCH_UNUSED)):
        import torch  # noqa: F401


def _finish(config: EngineConfig, loading: Loading) -> Engine:
    with loading.phase("imports"):
        from prong.engine.engine import Engine
    return Engine(config, loading.finish())
