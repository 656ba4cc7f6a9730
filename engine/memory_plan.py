"""Divides a device's memory among a model's parts, from its config alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .adapters.bank import adapter_bytes
from .execution.budget import bytes_for, fit_capacity
from .execution.buffers import total_bytes
from .execution.cache_layout import allocate_cache
from .execution.capacity import Capacity
from .model_parts import ModelParts
from .models.network import weight_bytes
from .vision.encoder import vision_bytes


@dataclass(frozen=True)
class MemoryPlan:
    """What a runner can hold, and the bytes that each part of it takes."""

    capacity: Capacity
    parts: dict[str, int]


def plan_memory(
    found: ModelParts, dtype: torch.dtype, on_cpu: bool, usable: int, head_bytes: int = 0
) -> MemoryPlan:
    """Fits a model into `usable` bytes, or raises a StartupError that says what to change.

    `head_bytes` is for an output head that the config ties, but the checkpoint does not.
    """
    config, model, fallback = found.config, found.model, found.fallback
    # Whatever has a size of its own goes in here. The buffers and the cache share the rest.
    parts: dict[str, int] = {}

    def fit() -> Capacity:
        return fit_capacity(config, model, dtype, on_cpu, usable - sum(parts.values()))

    if fallback:
        from .fallback.weights import working_bytes

        parts["weights"] = fallback.parameters * dtype.itemsize
        parts["transformers"] = working_bytes(fallback, fit())
    else:
        parts["weights"] = weight_bytes(model, dtype) + head_bytes
    if found.adapters or found.vision:
        # These grow with a step's size, which can only shrink as they take room.
        roomiest = fit()
        if found.adapters:
            parts["adapters"] = adapter_bytes(found.adapters, model, dtype, roomiest.tokens)
        if found.vision:
            parts["vision"] = vision_bytes(found.vision, model, dtype, roomiest)
    capacity = fit()
    cache = allocate_cache(model, capacity, dtype, torch.device("meta"))
    pool = total_bytes(cache) - total_bytes([cache.slot_table, cache.side_table])
    return MemoryPlan(
        capacity, parts | {"cache": pool, "buffers": bytes_for(model, capacity, dtype) - pool}
    )
