"""From a configuration to a model on its device, with the slow parts side by side.

Importing this module imports no torch: whatever needs none runs while that import does.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Self

from .checkpoint.hub import fetch_metadata, fetch_tokenizer, fetch_weights, weights_on_disk
from .checkpoint.read_ahead import ReadAhead, spare_memory
from .config import EngineConfig
from .device.head_start import load_torch_libraries, start_cuda
from .model_parts import find_parts
from .models.config.description import ModelDescription
from .text.tokenizer import Tokenizer, link_backend, start_transformers

if TYPE_CHECKING:
    import torch

    from .checkpoint.tensors import Fill
    from .drafting.stage import DraftStage
    from .drafting.weights import DraftNetwork
    from .execution.capacity import Capacity
    from .execution.runner import Runner
    from .fallback.model import FallbackModel
    from .models.network import Network
    from .sampling.processors import Processors
    from .vision.encoder import Vision

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """A model that is ready for an engine."""

    model: ModelDescription
    tokenizer: Tokenizer
    runner: Runner
    processors: Processors
    vision: Vision | None = None
    drafter: DraftStage | None = None


class Loading:
    """A model on its way to the device. Making one begins that, or refuses the model at once.

    Leaving its `with` block by an error ends what it began. `meanwhile` is work of the caller's
    that needs the GIL: it is given a thread while the weights, which do not, are copied.
    """

    def __init__(self, config: EngineConfig, meanwhile: Callable[[], object] = tuple) -> None:
        self._meanwhile = meanwhile
        self._began = time.perf_counter()
        self._seconds: dict[str, float] = {}
        with self.phase("config"):
            self._parts = parts = find_parts(config)
            self._config, self._model = parts.config, parts.model
            files = weights_on_disk(parts.config)
        self._transformers = start_transformers()
        self._read_ahead = ReadAhead(files, spare_memory())
        self._pool = ThreadPoolExecutor(4, "prong-loading")
        may_parse = threading.Event()
        self._tokenizer = self._pool.submit(self._read_tokenizer, may_parse)
        try:
            if "torch" not in sys.modules:
                link_backend()
                # Parsing a tokenizer holds the GIL for about as long as this leaves it free.
                with self.phase("libraries"):
                    load_torch_libraries(as_it_begins=may_parse.set)
                if config.device != "cpu":
                    self._pool.submit(self.phase("cuda")(start_cuda))
        finally:
            may_parse.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._read_ahead.stop()
        if failure and self._transformers:
            self._transformers.close()
        self._pool.shutdown()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times a part of the start, for the log."""
        start = time.perf_counter()
        yield
        self._seconds[name] = time.perf_counter() - start

    def finish(self) -> Loaded:
        """Puts the model on its device, and waits for the tokenizer."""
        from .device.selection import choose_device, gpu_faults_end_the_start
        from .execution.budget import choose_dtype
        from .execution.runner import warm_up
        from .sampling.processors import Processors
        from .vision.encoder import Vision

        processors = Processors(self._config.logits_processors)
        with self.phase("device"):
            device = choose_device(self._config)
            dtype = choose_dtype(self._config, self._model, device)
        with gpu_faults_end_the_start(device):
            if self._parts.fallback:
                runner, drafter = self._load_fallback(self._parts.fallback, device, dtype), None
            else:
                runner, drafter = self._load_runner(device, dtype)
            if device.type == "cuda":
                with self.phase("warm-up"):
                    warm_up(runner)
        tokenizer, vision = self._tokenizer.result(), None
        if found := self._parts.vision:
            vision = Vision(
                found, self._config, self._model, tokenizer, dtype, device, runner.capacity
            )
        log.info(
            "%s is ready on %s in %s after %.2f s (%s): context %d tokens, room for %s",
            self._config.model, runner.device.type, str(dtype).removeprefix("torch."),
            time.perf_counter() - self._began,
            ", ".join(f"{phase} {took:.2f}" for phase, took in self._seconds.copy().items()),
            runner.capacity.context, runner.capacity.describe_room(),
        )  # fmt: skip
        return Loaded(self._model, tokenizer, runner, processors, vision, drafter)

    def _read_tokenizer(self, may_parse: threading.Event) -> Tokenizer:
        config = self._config
        may_parse.wait()
        with self.phase("tokenizer"):
            return Tokenizer(
                fetch_tokenizer(config),
                self._model.vocab_size,
                config.chat_template,
                name=config.tokenizer or config.model,
                process=self._transformers,
                template_defaults=config.default_chat_template_kwargs,
            )

    def _load_runner(
        self, device: torch.device, dtype: torch.dtype
    ) -> tuple[Runner, DraftStage | None]:
        from prong.kernels.compile_cache import use_checked_cache

        from .adapters.bank import merge_adapter, open_bank
        from .checkpoint.tensors import copy_tensors
        from .device.graphs import capture_cuda_graph
        from .drafting.stage import DraftStage
        from .execution.runner import DecoderRunner

        network, drafter, copies, capacity = self._locate(device, dtype)
        parts, on_cpu = self._parts, device.type == "cpu"
        self._read_ahead.stop()
        reading = self._pool.submit(self.phase("weights")(copy_tensors), copies)
        self._pool.submit(self._meanwhile)
        with self.phase("cache"):
            capture = None if on_cpu or parts.config.enforce_eager else capture_cuda_graph
            bank = open_bank(parts.adapters, network, capacity.tokens) if parts.adapters else None
            runner, stage = (
                DecoderRunner(network, capacity, capture, bank, bool(parts.vision)),
                None,
            )
            if drafter and parts.drafter:
                stage = DraftStage(drafter, runner, parts.drafter.length)
        if not on_cpu:
            with self.phase("kernels"):
                use_checked_cache()
                runner.load_kernels()
                if stage:
                    stage.load_kernels()
        reading.result()
        if parts.adapters:
            merge_adapter(parts.adapters, network)
        return runner, stage

    def _locate(
        self, device: torch.device, dtype: torch.dtype
    ) -> tuple[Network, DraftNetwork | None, list[Fill], Capacity]:
        """Plans the memory, and finds the weights of the parts that it has room for."""
        from .drafting.weights import locate_drafter
        from .execution.budget import usable_bytes
        from .memory_plan import plan_memory
        from .models.network import Network

        with self.phase("plan"):
            # A model that cannot fit is refused before its weights download.
            room = dtype, device.type == "cpu", usable_bytes(self._config, device)
            plan = plan_memory(self._parts, *room)
        if self._tokenizer.done():
            self._tokenizer.result()  # And so is one whose tokenizer has failed.
        with self.phase("download"):
            files = fetch_weights(self._config)
        with self.phase("locate"):
            network, left_out = Network(self._model, dtype, device), plan.left_out
            copies, found = network.locate(files), plan.kept.drafter
            drafter = locate_drafter(found, network, files) if found else None
            unplanned = network.unplanned_bytes + (drafter.unplanned_bytes if drafter else 0)
            stored = drafter.found if drafter else None
            if unplanned or stored is not found:
                plan = plan_memory(replace(plan.kept, drafter=stored), *room, unplanned)
                left_out += plan.left_out
        for part in left_out:
            log.warning("There is no room for %s", part)
        if plan.advice:
            log.warning(plan.advice)
        self._parts = plan.kept
        if not (drafter and plan.kept.drafter):
            return network, None, copies, plan.capacity
        return network, drafter.network, copies + drafter.fills, plan.capacity

    def _load_fallback(
        self, fallback: FallbackModel, device: torch.device, dtype: torch.dtype
    ) -> Runner:
        # transformers imports its parts lazily, which two threads cannot safely make it do.
        self._tokenizer.result()
        from prong.kernels.compile_cache import use_checked_cache

        from .execution.budget import usable_bytes
        from .fallback.runner import FallbackRunner
        from .fallback.weights import check_model, load_model
        from .memory_plan import plan_memory

        config, model, on_cpu = self._config, self._model, device.type == "cpu"
        log.warning(
            "%s runs in transformers' code: it is slower than Prong's own families, and outside "
            "the bit-exact promise", fallback.name,
        )  # fmt: skip
        with self.phase("plan"):
            usable = usable_bytes(config, device)
            capacity = plan_memory(self._parts, dtype, on_cpu, usable).capacity
        with self.phase("download"):
            fetch_weights(config)
        self._read_ahead.stop()
        self._pool.submit(self._meanwhile)
        with self.phase("weights"):
            module = load_model(fallback, fetch_metadata(config), dtype, device)
        with self.phase("check"):
            if not on_cpu:
                use_checked_cache()
            check_model(module, fallback, dtype)
        with self.phase("cache"):
            runner = FallbackRunner(module, fallback.layout, model, capacity, dtype)
        if not on_cpu:
            with self.phase("kernels"):
                runner.load_kernels()
        return runner
