"""From a configuration to a model on its device, with the slow parts side by side."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from prong.engine.config import EngineConfig
from prong.engine.device.graphs import capture_cuda_graph
from prong.engine.execution.budget import choose_device, choose_dtype, fit_capacity, usable_bytes
from prong.engine.execution.runner import Runner
from prong.engine.models.checkpoint import copy_tensors
from prong.engine.models.description import ModelDescription, describe
from prong.engine.models.hub import fetch_metadata, fetch_tokenizer, fetch_weights
from prong.engine.models.weights import allocate_weights, locate_weights, weight_bytes
from prong.engine.plan import PAGE_SIZE
from prong.engine.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
T = TypeVar("T")


class Loaded(NamedTuple):
    model: ModelDescription
    tokenizer: Tokenizer
    runner: Runner


def load(config: EngineConfig) -> Loaded:
    seconds: dict[str, float] = {}

    def timed(phase: str, work: Callable[[], T]) -> T:
        start = time.perf_counter()
        value = work()
        seconds[phase] = time.perf_counter() - start
        return value

    def read_tokenizer() -> Tokenizer:
        return Tokenizer(fetch_tokenizer(config), model.vocab_size, config.chat_template)

    start = time.perf_counter()
    model = timed("config", lambda: describe(fetch_metadata(config)))
    device = timed("device", lambda: choose_device(config))
    dtype, on_cpu = choose_dtype(config, model, device), device.type == "cpu"
    with ThreadPoolExecutor(2) as pool:
        tokenizer = pool.submit(timed, "tokenizer", read_tokenizer)
        # A model that cannot fit is refused before its weights download.
        room = usable_bytes(config, device) - weight_bytes(model, dtype)
        capacity = fit_capacity(config, model, dtype, on_cpu, room)
        files = timed("download", lambda: fetch_weights(config))
        weights = allocate_weights(model, dtype, device)
        copies = locate_weights(weights, model, files)
        if model.tied_embeddings and weights.head is not weights.embedding:
            capacity = fit_capacity(config, model, dtype, on_cpu, room - weights.head.nbytes)
        capture = None if on_cpu or config.enforce_eager else capture_cuda_graph
        runner = timed("cache", lambda: Runner(model, weights, capacity, capture))
        reading = pool.submit(timed, "weights", lambda: copy_tensors(copies))
        if not on_cpu:
            timed("kernels", runner.load_kernels)
        reading.result()
        loaded = Loaded(model, tokenizer.result(), runner)
    log.info(
        "%s is ready on %s in %s after %.1f s (%s): context %d tokens, cache %d tokens",
        config.model, device.type, str(dtype).removeprefix("torch."), time.perf_counter() - start,
        ", ".join(f"{phase} {took:.1f}" for phase, took in seconds.items()),
        capacity.context, capacity.pages * PAGE_SIZE,
    )  # fmt: skip
    return loaded
