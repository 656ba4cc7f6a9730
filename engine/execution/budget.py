"""Chooses the dtype, the context and the size of the cache, by formula."""

import bisect
from collections.abc import Callable
from dataclasses import replace

import psutil
import torch

from ..config import EngineConfig
from ..errors import StartupError
from ..models.config.description import ModelDescription
from ..plan import PAGE_SIZE
from ..scheduling.pages import pages_for
from ..scheduling.sliding_window import least_pages
from .buffers import Capacity, allocate_buffers, total_bytes

_GIB = 2**30
# For what no formula covers: loaded kernels, graphs, and the scratch memory of repacking.
_GPU_RESERVE = _GIB // 2
_MOST_CPU_CACHE = 4 * _GIB
# Slots are numbered in 32 bits, and the host keeps a list of the pages.
_MOST_PAGES = 2**20
_SHORTEST_CONTEXT = 16 * PAGE_SIZE
# A checkpoint, a stem, and one beam's two.
_FEWEST_STATES = 4
# A hybrid's memory is divided as if each state stood for this many tokens' keys and values.
_TOKENS_A_STATE = 1024
# Likewise, as if each sequence had this many tokens, and two windows of them still in use.
_USUAL_LENGTH = 4096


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
    allowed = int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved()
    return min(free, allowed) - _GPU_RESERVE


def _with_states(
    config: EngineConfig,
    capacity: Capacity,
    bytes_for: Callable[[Capacity], int],
    on_cpu: bool,
    room: int,
) -> Capacity:
    """The most states that leave room for their tokens, and for any that the operator asks for."""

    def with_states(count: int) -> Capacity:
        # No sequence runs without a state.
        return replace(capacity, states=count, rows=min(capacity.rows, count))

    def is_too_many(count: int) -> bool:
        tokens = config.kv_cache_tokens or max(count * _TOKENS_A_STATE, config.max_model_len or 0)
        pages, context = -(-tokens // PAGE_SIZE) + 1, min(tokens, capacity.context)
        return bytes_for(replace(with_states(count), pages=pages, context=context)) > room

    # A beam has two, and the rest are for stems and checkpoints.
    most = 3 * capacity.rows
    if on_cpu:
        a_state = bytes_for(replace(capacity, states=1)) - bytes_for(capacity)
        most = min(most, _MOST_CPU_CACHE // a_state)
    more = range(_FEWEST_STATES + 1, most + 1)
    return with_states(_FEWEST_STATES + bisect.bisect_left(more, True, key=is_too_many))


def _with_pages(model: ModelDescription, capacity: Capacity, pages: int, context: int) -> Capacity:
    """That many pages and sliding-window layers' share of them, or what the context needs."""
    capacity = replace(capacity, pages=max(pages, pages_for(context) + 1), context=context)
    if not 0 < model.window < context:
        return capacity
    # Where every layer slides, other pages hold nothing, and should not be what runs out.
    usual = _USUAL_LENGTH if 0 in model.windows else context
    share = int(pages * min(1, (2 * model.window + 4 * PAGE_SIZE) / usual))
    least = least_pages(model.window, capacity.prefill_tokens, context)
    return replace(capacity, window=model.window, window_pages=max(share, least))


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count from 1 to `limit` that fits, or 0."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))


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


def fit_capacity(
    config: EngineConfig, model: ModelDescription, dtype: torch.dtype, on_cpu: bool, room: int
) -> Capacity:
    """The longest context, and then the largest cache, in the `room` that the weights leave."""
    capacity = asked_capacity(config, model, on_cpu)

    def bytes_for(trial: Capacity) -> int:
        rows = trial.context + model.full_heads.rope.short_context
        angles = 4 * rows * sum(each.rotary_dim for each in {*model.head_shapes.values()})
        return angles + total_bytes(allocate_buffers(model, trial, dtype, torch.device("meta")))

    if model.recurrent:
        capacity = _with_states(config, capacity, bytes_for, on_cpu, room)

    def size(pages: int, context: int) -> int:
        return bytes_for(_with_pages(model, capacity, pages, context))

    most_pages = min((config.kv_cache_tokens or 2**40) // PAGE_SIZE, _MOST_PAGES)
    # One page more than the context: a fork cannot use the room left in its prompt's last page.
    wanted = min(capacity.context, (most_pages - 1) * PAGE_SIZE)
    fitting = _most(pages_for(wanted), lambda pages: size(0, pages * PAGE_SIZE) <= room)
    context = min(wanted, fitting * PAGE_SIZE)
    if context < min(_SHORTEST_CONTEXT, capacity.context) and not config.kv_cache_tokens:
        missing = (size(0, _SHORTEST_CONTEXT) - room) / _GIB + 0.1
        raise StartupError(
            f"the model is too big for this device: it needs {missing:.1f} GiB "
            "more. Use a larger GPU or a smaller model, set QUANTIZATION=fp8, or raise "
            "GPU_MEMORY_UTILIZATION"
        )
    if context < (config.max_model_len or min(PAGE_SIZE, capacity.context)):
        raise StartupError(
            f"the cache can hold a context of {max(context, 0)} tokens, fewer than MAX_MODEL_LEN "
            "asks: lower it, leave it unset, or raise KV_CACHE_TOKENS or GPU_MEMORY_UTILIZATION"
        )
    if on_cpu and not config.kv_cache_tokens:
        room = min(room, size(0, 0) + _MOST_CPU_CACHE)
    pages = _most(most_pages, lambda pages: size(pages, context) <= room)
    return _with_pages(model, capacity, pages, context)
