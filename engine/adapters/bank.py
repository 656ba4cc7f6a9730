"""The adapters' weights, in host memory and in the device's slots."""

import torch

from ..models.config.description import ModelDescription
from ..models.layers.stream import StepAdapters
from ..models.network import Network
from ..plan import AdapterRun
from ..scheduling.adapter_slots import AdapterSlots
from .files import FoundAdapters


class AdapterBank:
    """Holds the adapters that jobs choose among."""

    slots: AdapterSlots

    def upload(self, runs: list[AdapterRun]) -> StepAdapters:
        """The result is a part of a graph's key."""
        raise NotImplementedError


def adapter_bytes(
    found: FoundAdapters, model: ModelDescription, dtype: torch.dtype, tokens: int
) -> int:
    """The device's memory for the slots, and for steps of so many tokens."""
    return 0


def open_bank(found: FoundAdapters, network: Network, tokens: int) -> AdapterBank | None:
    """Needs none of the network's weights. None if no job will need a slot."""
    return None


def merge_adapter(found: FoundAdapters, network: Network) -> None:
    """Once the network's weights are there, merges the adapter that MODEL_NAME names."""
