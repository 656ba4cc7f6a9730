"""The engine as its callers see it: any thread submits, and one thread of its own steps."""

import gc
import logging
import queue
import threading
import time
import traceback
from collections.abc import Iterable, Sequence
from typing import Self

import torch

from .config import EngineConfig
from .errors import EngineStoppedError
from .execution.capacity import Capacity
from .loading import Loaded
from .output_stream import OutputStream, wake
from .preparation import Preparer
from .request import OutputLimit, SamplingParams, Tick, go_on
from .scheduling.blocks import BlockPool
from .scheduling.kv_cache_manager import KVCacheManager
from .scheduling.pages import PagePool
from .scheduling.recurrent_states import RecurrentStateCache
from .scheduling.scheduler import Scheduler
from .scheduling.sequence_group import Prompt
from .scheduling.sliding_window import SlidingWindowCache
from .search.call import RunningCall
from .search.generation import Generation
from .search.host_work import MAX_TURN_S
from .search.prepared_request import PreparedRequest
from .stats import EngineStats
from .stepper import Stepper
from .streams import release_spare_memory

log = logging.getLogger(__name__)

# Up to this many tokens, a step is bound by reading the weights and drafts ride along for free.
_DRAFT_TOKENS = {"cuda": 32, "cpu": 16}


def manage_cache(size: Capacity, prefix_caching: bool) -> KVCacheManager:
    """The host's accounts of a runner's cache."""
    if not size.block_pages:
        return KVCacheManager(PagePool(size.pages), size.rows, prefix_caching)
    pool = BlockPool(size.blocks, size.block_pages)
    group = (
        SlidingWindowCache(pool, size.window, size.prefill_tokens)
        if size.window
        else RecurrentStateCache(pool)
    )
    return KVCacheManager(pool, size.rows, prefix_caching, [group])


def assemble(
    loaded: Loaded,
    prefix_caching: bool,
    draft_tokens: int,
    turn_s: float = MAX_TURN_S,
    overlaps: bool = True,
) -> tuple[Preparer, Stepper]:
    """An engine's two halves, with no thread."""
    model, tokenizer, runner, processors, _, drafter = loaded
    size, adapters = runner.capacity, runner.adapter_slots
    manager = manage_cache(size, prefix_caching)
    scheduler = Scheduler[Generation](
        manager, size.prefill_tokens, draft_tokens, adapters, drafter.profile if drafter else None
    )
    stepper = Stepper(scheduler, runner, turn_s, overlaps, drafter)
    return Preparer(model, tokenizer, size, processors, manager.longest_beams, adapters), stepper


class Engine:
    """A loaded model and the thread that steps it. Its methods are safe to call from any thread."""

    def __init__(self, config: EngineConfig, loaded: Loaded) -> None:
        self.config, self.tokenizer, self.vision = config, loaded.tokenizer, loaded.vision
        self.max_model_len = loaded.runner.capacity.context
        self.device_type = loaded.runner.device.type
        # Why the engine's thread died, if it has.
        self.failure: str | None = None

        draft_tokens = _DRAFT_TOKENS[self.device_type] if config.speculation else 0
        self._preparer, self._stepper = assemble(
            loaded, config.enable_prefix_caching, draft_tokens, overlaps=self.device_type != "cpu"
        )
        # A new call, or the stream of one whose state has changed. None closes the engine.
        self._inbox: queue.SimpleQueue[RunningCall | OutputStream | None] = queue.SimpleQueue()
        self._submitted = self._added = 0
        self._lock = threading.Lock()
        self._stopped: EngineStoppedError | None = None
        self._step_began: float | None = None
        self._thread = threading.Thread(target=self._run, name="prong-engine", daemon=True)
        self._thread.start()

    def prepare(
        self, prompts: Iterable[list[int] | Prompt], params: SamplingParams, tick: Tick = go_on
    ) -> list[PreparedRequest]:
        """A call's requests, one for each prompt. Raises RequestError, and can take seconds."""
        return self._preparer.prepare(prompts, params, tick)

    def submit(
        self, requests: list[PreparedRequest], stream: bool, limits: Sequence[OutputLimit] = ()
    ) -> OutputStream:
        """Starts a call. Choice i of prompt p gets the index p * n + i."""
        outputs = OutputStream(self._inbox.put)
        with self._lock:
            if self._stopped is None:
                self._submitted += 1
                self._inbox.put(RunningCall(requests, stream, outputs, limits))
            else:
                outputs.post([], True, self._stopped)
        return outputs

    def stats(self) -> EngineStats:
        scheduler = self._stepper.scheduler
        # Read before the calls, so that a job on its way between the two is never missed.
        arriving = self._submitted - self._added
        calls, pool = list(self._stepper.calls.values()), scheduler.cache_manager.pool
        running = sum(
            bool(call.running or call.is_paused or call.work.is_pending) for call in calls
        )
        return EngineStats(
            **vars(self._stepper.totals),
            running_jobs=running,
            waiting_jobs=len(calls) - running,
            arriving_jobs=arriving,
            free_rows=scheduler.cache_manager.free_rows,
            free_share=scheduler.cache_manager.free_share,
            held_pages=pool.total - pool.free,
            total_pages=pool.total,
            cached_prompt_tokens=scheduler.cache_manager.cached_tokens,
            preemptions=scheduler.preemptions,
        )

    def stalled_for(self) -> float:
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def close(self) -> None:
        """Fails the jobs that are still running, and frees the model's memory."""
        self._inbox.put(None)
        self._thread.join()
        if self.vision:
            self.vision.close()
        self.tokenizer.close()
        self._preparer.close()
        self._stepper.release_runner()
        gc.collect()
        release_spare_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        try:
            with torch.no_grad():
                while self._read_inbox():
                    self._step_began = time.monotonic()
                    self._stepper.step()
                    self._step_began = None
        except BaseException as error:
            # An exception's message may quote a job's text; its frames cannot.
            frames = "".join(traceback.format_tb(error.__traceback__))
            detail = f": {error}" if isinstance(error, RuntimeError | MemoryError) else ""
            log.error("the engine died of %s%s\n%s", type(error).__name__, detail, frames)
            self.failure = type(error).__name__
            self._stop(f"it died of {self.failure}; send the job again")
        else:
            self._stop("it was closed")

    def _read_inbox(self) -> bool:
        """Waits until there is something to do. False when the engine is to close."""
        while not (self._stepper.busy and self._inbox.empty()):
            if (message := self._inbox.get()) is None:
                return False
            if isinstance(message, OutputStream):
                self._stepper.attend_to(message)
            else:
                self._stepper.add(message)
                self._added += 1
        return True

    def _stop(self, reason: str) -> None:
        with self._lock:
            error = self._stopped = EngineStoppedError(reason)
        self._stepper.fail_all(error)
        while not self._inbox.empty():
            if isinstance(message := self._inbox.get(), RunningCall):
                wake([message.outputs.post([], True, error)])
