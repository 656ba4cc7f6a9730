"""The one thread that loads a tower and runs it. Importing it imports no transformers."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ..checkpoint.hub import fetch_weights
from ..checkpoint.json_fields import JsonFields
from ..config import EngineConfig
from ..device.memory import is_out_of_memory
from ..errors import EngineStoppedError, InternalError, RequestError, StartupError
from ..request import Tick, go_on
from .family import Pixels, VisionFamily
from .feature_cache import FeatureCache

if TYPE_CHECKING:
    from .tower import Tower

log = logging.getLogger(__name__)

# Between the ticks of a thread that waits.
POLL_S = 0.05

_Result = TypeVar("_Result")


def unfit(problem: object) -> RequestError:
    return RequestError("messages", f"this model cannot take images: {problem}")


class TowerThread:
    """Encodes images into the cache, one at a time and each once. Its methods block.

    Nothing is loaded before the first image or `load`: importing transformers holds the GIL for
    seconds, which a cold start should not pay.
    """

    def __init__(
        self, family: VisionFamily, stated: JsonFields, config: EngineConfig, dtype: torch.dtype,
        device: torch.device, cache: FeatureCache,
    ) -> None:  # fmt: skip
        self._family, self._stated, self._config = family, stated, config
        self._dtype, self._device, self._cache = dtype, device, cache
        self._thread = ThreadPoolExecutor(1, "prong-vision")
        self._is_closed = False
        self._processor: Any = None
        self._tower: Tower | None = None

    def processor(self, tick: Tick) -> Any:
        """transformers' image processor, which any thread may then call."""
        return self._processor or self._run(self._load_processor, tick)

    def encode(self, digest: bytes, pixels: Pixels, rows: Tensor, tick: Tick) -> None:
        self._run(partial(self._encode, digest, pixels, rows), tick)

    def load(self) -> None:
        self.processor(go_on)
        self._run(self._loaded_tower, go_on)

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)
        self._tower = None

    def _run(self, work: Callable[[], _Result], tick: Tick) -> _Result:
        """Work that has begun is finished even if `tick` raises, so a retry finds it done."""
        try:
            future = self._thread.submit(_explained, work)
            try:
                while not (future.cancelled() or wait([future], POLL_S).done):
                    tick()
                return future.result()
            finally:
                future.cancel()
        except (RuntimeError, CancelledError):
            if self._is_closed:
                raise EngineStoppedError("it was closed") from None
            raise

    def _load_processor(self) -> Any:
        from .tower import make_processor

        self._processor = self._processor or make_processor(self._family)
        return self._processor

    def _loaded_tower(self) -> "Tower":
        from .tower import Tower

        if self._tower is None:
            began, files = time.perf_counter(), fetch_weights(self._config)
            self._tower = Tower(self._family, self._stated, files, self._dtype, self._device)
            log.info("The vision tower loaded in %.2f s", time.perf_counter() - began)
        return self._tower

    def _encode(self, digest: bytes, pixels: Pixels, rows: Tensor) -> None:
        if not self._cache.is_filled(digest):
            self._loaded_tower().encode(pixels, rows)
            self._cache.keep(digest, rows)


def _explained(work: Callable[[], _Result]) -> _Result:
    """Fails with a job's error, which keeps none of the device's memory alive in a traceback."""
    failure: RequestError
    try:
        return work()
    except StartupError as error:
        failure = unfit(error)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        log.warning("The vision tower ran out of memory")
        failure = InternalError(
            "worker", "out of memory for an image; send a smaller one, or send the job again"
        )
    raise failure
