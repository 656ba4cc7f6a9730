"""Divides a device's memory among a model's parts, from its config alone."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from .adapters.bank import adapter_bytes
from .drafting.buffers import drafter_bytes
from .drafting.weights import build_drafter
from .errors import StartupError
from .execution.budget import bytes_for, fit_capacity
from .execution.buffers import total_bytes
from .execution.cache_layout import allocate_cache
from .execution.capacity import Capacity
from .model_parts import ModelParts
from .models.network import Network, weight_bytes
from .vision.encoder import vision_bytes

_NO_TOWER = "the vision tower, so images are refused: lower MAX_MODEL_LEN, or use a larger GPU"
_NO_HEAD = "the MTP head, which would shorten the context: lower MAX_MODEL_LEN to draft with it"
_TEXT_ONLY = "If no job has images, LANGUAGE_MODEL_ONLY=true gives a context of {:,} tokens"


@dataclass(frozen=True)
class MemoryPlan:
    """What a runner can hold, and the bytes that each part of it takes."""

    capacity: Capacity
    parts: dict[str, int]
    # What it has room for, and in words what it has not.
    kept: ModelParts
    left_out: tuple[str, ...] = ()
    # A setting that would give a longer context.
    advice: str = ""


def plan_memory(
    found: ModelParts, dtype: torch.dtype, on_cpu: bool, usable: int, unplanned: int = 0
) -> MemoryPlan:
    """Fits a model into `usable` bytes, or raises a StartupError that says what to change.

    `unplanned` is for weights that the configs did not imply. What the operator did not ask for
    gives way: an MTP head if it would shorten the context, and a tower if nothing fits with it.
    """
    divide = partial(_divide, dtype=dtype, on_cpu=on_cpu, usable=usable, unplanned=unplanned)
    head = found.drafter if found.drafter and found.drafter.is_optional else None
    needed = replace(found, drafter=None) if head else found
    try:
        plan = divide(needed)
    except StartupError:
        if not needed.vision:
            raise
        plan = replace(divide(replace(needed, vision=None)), left_out=(_NO_TOWER,))
    if plan.kept.vision and plan.capacity.context < (
        found.config.max_model_len or found.model.max_context
    ):
        context = divide(replace(needed, vision=None)).capacity.context
        if context > plan.capacity.context:
            plan = replace(plan, advice=_TEXT_ONLY.format(context))
    if head is None:
        return plan
    with suppress(StartupError):
        drafting = divide(replace(plan.kept, drafter=head))
        if drafting.capacity.context == plan.capacity.context:
            return replace(drafting, left_out=plan.left_out, advice=plan.advice)
    return replace(plan, left_out=(*plan.left_out, _NO_HEAD))


def _divide(
    found: ModelParts, dtype: torch.dtype, on_cpu: bool, usable: int, unplanned: int
) -> MemoryPlan:
    config, model, fallback = found.config, found.model, found.fallback
    # Whatever has a size of its own goes in here. The buffers and the caches share the rest.
    parts: dict[str, int] = {}
    drafter = found.drafter and build_drafter(found.drafter, Network(model, dtype, "meta"))

    def drafting(capacity: Capacity) -> int:
        return drafter_bytes(drafter, model.vocab_size, capacity) if drafter else 0

    def fit() -> Capacity:
        return fit_capacity(config, model, dtype, on_cpu, usable - sum(parts.values()), drafting)

    if fallback:
        from .fallback.weights import working_bytes

        parts["weights"] = fallback.parameters * dtype.itemsize
        parts["transformers"] = working_bytes(fallback, fit())
    else:
        parts["weights"] = weight_bytes(model, dtype) + unplanned
    if found.adapters or found.vision:
        # These grow with a step's size, which can only shrink as they take room.
        roomiest = fit()
        if found.adapters:
            parts["adapters"] = adapter_bytes(found.adapters, model, dtype, roomiest.tokens)
        if found.vision:
            parts["vision"] = vision_bytes(found.vision, model, dtype, roomiest)
    capacity = fit()
    if drafter:
        parts["drafter"] = drafting(capacity)
    cache = allocate_cache(model, capacity, dtype, torch.device("meta"))
    pool = total_bytes(cache) - total_bytes([cache.slot_table, cache.side_table])
    parts |= {"cache": pool, "buffers": bytes_for(model, capacity, dtype) - pool}
    return MemoryPlan(capacity, parts, found)
