"""Compiles the engine's real launches for a GPU that is not there, on tensors with no memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from prong.engine.adapters.bank import stand_in_bank
from prong.engine.config import EngineConfig
from prong.engine.drafting.stage import DraftStage
from prong.engine.drafting.weights import build_drafter
from prong.engine.execution.budget import asked_capacity, choose_dtype
from prong.engine.execution.cache_layout import least_pool
from prong.engine.execution.runner import DecoderRunner
from prong.engine.model_parts import ModelParts
from prong.engine.models.config.description import ModelDescription
from prong.engine.models.network import Network
from prong.engine.plan import PAGE_SIZE
from prong.kernels import cards, launch
from prong.kernels.cards import Card
from prong.kernels.compile_cache import use_checked_cache

_TENSOR_MEMORY_COLUMNS = 512


class _Driver:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, card: Card) -> None:
        self._capability, self._multiprocessors = card
        self.utils = self

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"multiprocessor_count": self._multiprocessors}

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self) -> int:
        # Triton keeps compiled kernels by device.
        return self._capability

    def get_current_stream(self, device: int) -> int:
        return 0


def pretend_gpu(card: Card) -> None:
    """Makes Triton compile for that card, for the rest of this process."""
    use_checked_cache()
    triton.runtime.driver.set_active(_Driver(card))
    cards.card.cache_clear()


def dry_runner(model: ModelDescription, config: EngineConfig, lora: bool = False) -> DecoderRunner:
    """A runner on the meta device. Its cache is the smallest, since its size chooses no kernel.

    With `lora`, it also loads the kernels of any adapters.
    """
    dtype = choose_dtype(config, model, torch.device("cuda"))
    asked = replace(asked_capacity(config, model, on_cpu=False), context=PAGE_SIZE)
    capacity = least_pool(model, dtype, asked)
    network = Network(model, dtype, "meta")
    bank = stand_in_bank(network, capacity.tokens) if lora else None
    return DecoderRunner(network, capacity, None, bank, takes_images=True)


def dry_parts(parts: ModelParts, lora: bool) -> list[DecoderRunner | DraftStage]:
    """All whose kernels a worker loads as it starts, in that order."""
    runner, found = dry_runner(parts.model, parts.config, lora), parts.drafter
    if found is None:
        return [runner]
    return [runner, DraftStage(build_drafter(found, runner.decoder.network), runner, found.length)]


def compiled_kernels() -> Iterator[Any]:
    """Every variant that has been launched for the present target."""
    for kernel in launch.launched:
        yield from kernel.device_caches[cards.card().capability][0].values()


def check_shared_memory() -> None:
    card = cards.card()
    for kernel in compiled_kernels():
        if (kernel.metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
            raise RuntimeError(
                f"{kernel.name} needs too much tensor memory: {kernel.src.constants}"
            )
        if kernel.metadata.shared > card.shared_memory:
            raise RuntimeError(
                f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory, and "
                f"sm_{card.capability} has {card.shared_memory}: {kernel.src.constants}"
            )
