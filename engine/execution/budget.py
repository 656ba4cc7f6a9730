"""Chooses the dtype, the context, and the sizes of the buffers and the cache, by formula."""

from collections.abc import Callable
from dataclasses import replace

import psutil
import torch

from ..config import EngineConfig
from ..errors import StartupError
from ..models.config.description import ModelDescription
from ..models.config.families import FAMILIES
from ..plan import PAGE_SIZE
from ..scheduling.pages import pages_for
from .buffers import allocate_buffers, total_bytes
from .cache_layout import least_pool
from .capacity import Capacity, most_that_fit

GIB = 2**30
# For what no formula covers: the allocator's rounding, kernels, graphs, and repacking's scratch.
GPU_RESERVE = GIB // 2
_MOST_CPU_CACHE = 4 * GIB
# Slots are numbered in 32 bits, and the host keeps a list of the pages or of their blocks.
_MOST_LISTED, _MOST_PAGES = 2**20, 2**22
_SHORTEST_CONTEXT = 16 * PAGE_SIZE
# For each size that changes only speed: the least that it is halved to, and the share of the room
# that its buffers may take.
_HALVED = {"prefill_tokens": (512, 1 / 12), "draws": (32, 1 / 24), "partials": (512, 1 / 48)}
_FEWEST_ROWS, _ROWS_SHARE = 32, 1 / 20
# What multiplies those shares, in turn, until the context fits.
_SCALES = (1, 1 / 2, 1 / 4, 0)


def choose_dtype(
    config: EngineConfig, model: ModelDescription, device: torch.device
) -> torch.dtype:
    name: str = config.dtype
    if name == "auto" and device.type == "cpu":
        name = "float32"
    elif name == "auto":
        is_half = model.checkpoint_dtype == "float16" and not model.traits.overflows_float16
        name = "float16" if is_half else "bfloat16"
    elif name == "float16" and model.traits.overflows_float16:
        raise StartupError(
            f"DTYPE is float16, which {model.family} overflows: use bfloat16, or leave it unset"
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def usable_bytes(config: EngineConfig, device: torch.device) -> int:
    """The bytes that may still be allocated on the device."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    free, total = torch.cuda.mem_get_info()
    return usable_on_gpu(config, total, free, torch.cuda.memory_reserved())


def usable_on_gpu(config: EngineConfig, total: int, free: int, taken: int = 0) -> int:
    """`usable_bytes` for a card that reports this much, of which torch has `taken` some."""
    return min(free, int(total * config.gpu_memory_utilization) - taken) - GPU_RESERVE


def asked_capacity(config: EngineConfig, model: ModelDescription, on_cpu: bool) -> Capacity:
    """What the settings ask for, with no cache yet."""
    if (config.max_model_len or 0) > model.max_context:
        raise StartupError(
            f"MAX_MODEL_LEN is {config.max_model_len}, but this model has {model.max_context} "
            "positions: lower it, or leave it unset"
        )
    return Capacity(
        pages=0,
        rows=config.max_num_seqs,
        context=config.max_model_len or model.max_context,
        prefill_tokens=config.max_num_batched_tokens or (1024 if on_cpu else 8192),
    )


def bytes_for(model: ModelDescription, capacity: Capacity, dtype: torch.dtype) -> int:
    """All of a runner's memory but the weights."""
    rows = capacity.context + model.full_heads.rope.short_context
    angles = 4 * rows * sum(each.rotary_dim for each in {*model.head_shapes.values()})
    return angles + total_bytes(allocate_buffers(model, capacity, dtype, torch.device("meta")))


def fit_capacity(
    config: EngineConfig,
    model: ModelDescription,
    dtype: torch.dtype,
    on_cpu: bool,
    room: int,
    beside: Callable[[Capacity], int] = lambda _: 0,
) -> Capacity:
    """Divides the `room` that the weights leave: a share for the buffers, then the longest
    context, and then the largest pool. The buffers give way to a context that was asked for.

    `beside` is the bytes of whatever else grows with the capacity.
    """
    budget, asked = (
        _Budget(config, model, dtype, room, beside),
        asked_capacity(config, model, on_cpu),
    )
    most_pages = min((config.kv_cache_tokens or 2**40) // PAGE_SIZE, _MOST_LISTED)
    asked = replace(asked, context=min(asked.context, (most_pages - 1) * PAGE_SIZE))
    leanest = budget.with_buffers(asked, scale=0)
    longest = budget.longest_context(leanest)
    shortest = config.max_model_len or max(min(_SHORTEST_CONTEXT, asked.context), 1)
    if longest < shortest:
        raise budget.refusal(leanest, longest)
    asked, scales = replace(asked, context=longest), iter(_SCALES)
    # On a CPU, a buffer costs only as much of it as is used.
    capacity = asked if on_cpu else budget.with_buffers(asked, next(scales))
    while (context := budget.longest_context(capacity)) < shortest:
        capacity = budget.with_buffers(asked, next(scales))
    return budget.with_pool(replace(capacity, context=context), on_cpu)


class _Budget:
    """Tries sizes against the room."""

    def __init__(
        self,
        config: EngineConfig,
        model: ModelDescription,
        dtype: torch.dtype,
        room: int,
        beside: Callable[[Capacity], int],
    ) -> None:
        self._beside = beside
        self._config, self._model, self._dtype, self._room = config, model, dtype, room

    def _size(self, capacity: Capacity) -> int:
        return bytes_for(self._model, capacity, self._dtype) + self._beside(capacity)

    def _least_size(self, capacity: Capacity, context: int) -> int:
        return self._size(least_pool(self._model, self._dtype, replace(capacity, context=context)))

    def longest_context(self, capacity: Capacity) -> int:
        """Up to the capacity's own, with its buffers."""

        def context(pages: int) -> int:
            return min(pages * PAGE_SIZE, capacity.context)

        def fits(pages: int) -> bool:
            return self._least_size(capacity, context(pages)) <= self._room

        return context(most_that_fit(pages_for(capacity.context), fits))

    def with_buffers(self, asked: Capacity, scale: float) -> Capacity:
        """Cuts each buffer down to `scale` times its share of the room."""
        least = {name: floor for name, (floor, _) in _HALVED.items()}
        least["prefill_tokens"] = self._config.max_num_batched_tokens or least["prefill_tokens"]
        least["rows"] = min(asked.rows, _FEWEST_ROWS)
        leanest = replace(asked, **least)
        if not scale:
            return leanest
        pool = least_pool(self._model, self._dtype, leanest)
        base, room = self._size(pool), scale * self._room

        def cost(name: str, size: int) -> int:
            return self._size(replace(pool, **{name: size})) - base

        sizes = {name: getattr(asked, name) for name in _HALVED}
        for name, (_, share) in _HALVED.items():
            while sizes[name] > least[name] and cost(name, sizes[name]) > share * room:
                sizes[name] //= 2
        # No sequence runs without a page, nor without a block where there are any.
        most = min(asked.rows, self._room // cost("pages", pool.pages + (pool.block_pages or 1)))
        rows = most_that_fit(most, lambda rows: cost("rows", rows) <= _ROWS_SHARE * room)
        return replace(asked, rows=max(rows, least["rows"]), **sizes)

    def with_pool(self, capacity: Capacity, on_cpu: bool) -> Capacity:
        """The largest pool that fits, and that KV_CACHE_TOKENS can use."""
        least, room = least_pool(self._model, self._dtype, capacity), self._room
        unit = least.block_pages or 1
        most = min(_MOST_LISTED * unit, _MOST_PAGES)
        if tokens := self._config.kv_cache_tokens:
            pages = tokens // PAGE_SIZE
            # Of states, a beam has two, and the rest are for stems and checkpoints.
            blocks = pages if least.window else min(pages, 3 * least.rows)
            most = min(most, least.holding(pages, blocks).pages)
        elif on_cpu:
            room = min(room, self._least_size(capacity, PAGE_SIZE) + _MOST_CPU_CACHE)
        size = self._size(least)
        each = self._size(replace(least, pages=least.pages + unit)) - size
        more = min((room - size) // each, (most - least.pages) // unit)
        return replace(least, pages=least.pages + unit * max(more, 0))

    def refusal(self, leanest: Capacity, longest: int) -> StartupError:
        config, model = self._config, self._model
        shortest = min(_SHORTEST_CONTEXT, config.max_model_len or model.max_context)
        if (missing := self._least_size(leanest, shortest) - self._room) > 0:
            # A model in transformers' code is never quantised.
            can_round = model.family in FAMILIES and not model.quantisation.rules
            rounding = ", set QUANTIZATION=fp8" * can_round
            return StartupError(
                f"the model is too big for this device: it needs {missing / GIB + 0.05:.1f} GiB "
                f"more. Use a larger GPU or a smaller model{rounding}, or raise "
                "GPU_MEMORY_UTILIZATION"
            )
        remedies = ["raise KV_CACHE_TOKENS"]
        if longest < leanest.context:
            remedies = ["set KV_CACHE_DTYPE=fp8"] * (not model.fp8_cache)
            remedies += ["unset MAX_NUM_BATCHED_TOKENS"] * bool(config.max_num_batched_tokens)
            remedies += ["raise GPU_MEMORY_UTILIZATION", "use a larger GPU"]
        *first, last = ["lower it", "leave it unset", *remedies]
        return StartupError(
            f"the cache can hold a context of {max(longest, 0)} tokens, fewer than MAX_MODEL_LEN "
            f"asks: {', '.join(first)}, or {last}"
        )
