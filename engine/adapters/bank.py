"""The adapters' weights, in host memory and in the device's slots."""

import re
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future

import torch
from torch import Tensor

from prong.kernels.lora import BLOCK_RANKS, Lora, lora_table, table_words

from ..device.transfer import Uploader
from ..models.config.description import ModelDescription
from ..models.layers.part import Builder
from ..models.layers.stream import StepAdapters
from ..models.network import Network, needs_of
from ..plan import AdapterRun
from ..scheduling.adapter_slots import AdapterSlots
from .copier import SlotCopier
from .files import FoundAdapters
from .layout import SlotLayout
from .updates import Updates, dense_projections, match_adapters, rank_of, read_factors

# Merging works on this many weights at a time, within the budget's reserve.
_MERGED_AT_ONCE = 1 << 23


class AdapterBank:
    """Holds the adapters that jobs choose among, for steps of up to `tokens` tokens."""

    slots: AdapterSlots

    def __init__(self, builder: Builder, layout: SlotLayout, count: int, tokens: int) -> None:
        """Its `count` slots are empty until `load`."""
        self._layout = layout
        self._memory, table, scratch = _allocate(layout, count, tokens, builder)
        loras = {
            next(iter(place.modules)): Lora(
                *place.factors(self._memory), tuple(place.modules.values()), table, scratch
            )
            for place in layout.places
        }
        self._adapters, self._stand_ins = StepAdapters(loras), _in_every_layer(loras, builder)
        self._upload, self._copier = Uploader(table), SlotCopier(self._memory)
        self._pieces: dict[str | None, list[Tensor]] = {}
        # Of the adapter in each slot.
        self._blocks = [0] * count
        self._uploaded: list[AdapterRun] | None = None
        self.slots = AdapterSlots([], count, self._sender())

    def load(self, adapters: Mapping[str | None, Updates]) -> None:
        """Reads them all, and puts the first in the slots. Raises StartupError."""
        dtype, count = self._memory.dtype, len(self._memory)
        for slot, (name, updates) in enumerate(adapters.items()):
            packed = self._layout.pack(read_factors(updates, dtype), dtype)
            if slot < count:
                self._memory[slot, : len(packed)] = packed
                self._blocks[slot] = len(packed)
            if len(adapters) > count:
                self._pieces[name] = self._copier.staged(packed)
        self.slots = AdapterSlots(adapters, count, self._sender())

    def upload(self, runs: list[AdapterRun]) -> StepAdapters:
        """The result is a part of a graph's key. With no runs, it is for loading kernels."""
        # While jobs decode, one step's runs are the next one's.
        if runs != self._uploaded:
            self._upload(lora_table(runs, self._blocks))
            self._uploaded = runs
        return self._adapters if runs else self._stand_ins

    def send(self, name: str | None, slot: int) -> Future[None]:
        pieces = self._pieces[name]
        self._blocks[slot], self._uploaded = sum(map(len, pieces)) // self._layout.block_size, None
        return self._copier.send(pieces, slot)

    def _sender(self) -> "AdapterBank":
        # The scheduler outlives a closed engine's runner, and must not keep its memory.
        sender: AdapterBank = weakref.proxy(self)
        return sender


def adapter_bytes(
    found: FoundAdapters, model: ModelDescription, dtype: torch.dtype, tokens: int
) -> int:
    """The device's memory for the slots, and for steps of so many tokens."""
    chosen, needs = match_adapters(found, model, dtype).chosen, needs_of(model, dtype)
    if not chosen:
        return 0
    layout, count = _layout(needs, chosen.values()), min(found.slots, len(chosen))
    return sum(each.nbytes for each in _allocate(layout, count, tokens, needs))


def open_bank(found: FoundAdapters, network: Network, tokens: int) -> AdapterBank | None:
    """Needs none of the network's weights. None if no job will need a slot."""
    builder = network.builder
    if not (chosen := match_adapters(found, builder.model, builder.dtype).chosen):
        return None
    layout, count = _layout(builder, chosen.values()), min(found.slots, len(chosen))
    bank = AdapterBank(builder, layout, count, tokens)
    bank.load(chosen)
    return bank


def stand_in_bank(network: Network, tokens: int) -> AdapterBank:
    """An empty one that launches the kernels of any adapter, for compiling them ahead of time."""
    projections = dense_projections(network.builder)
    ranks = {module: 2 * BLOCK_RANKS for each in projections for module in each.modules}
    return AdapterBank(network.builder, SlotLayout(projections, ranks), 1, tokens)


def merge_adapter(found: FoundAdapters, network: Network) -> None:
    """Once the network's weights are there, merges the adapter that MODEL_NAME names."""
    builder = network.builder
    factors = read_factors(
        match_adapters(found, builder.model, builder.dtype).merged, torch.float32
    )
    for projection in dense_projections(builder):
        parts = projection.matrix.values.split(list(projection.modules.values()))
        for module, weights in zip(projection.modules, parts, strict=True):
            if module in factors:
                a, b = (each.to(weights.device) for each in factors[module])
                rows = max(_MERGED_AT_ONCE // weights.shape[1], 1)
                for some, own in zip(weights.split(rows), b.split(rows), strict=True):
                    some.copy_(torch.addmm(some.float(), own, a))


def _layout(builder: Builder, adapters: Iterable[Updates]) -> SlotLayout:
    ranks: dict[str, int] = {}
    for updates in adapters:
        for module, group in updates.items():
            ranks[module] = max(ranks.get(module, 0), rank_of(group))
    return SlotLayout(dense_projections(builder), ranks)


def _allocate(
    layout: SlotLayout, count: int, tokens: int, builder: Builder
) -> tuple[Tensor, Tensor, Tensor]:
    """The slots, the table and the scratch memory."""
    device = builder.device
    return (
        torch.empty(count, layout.blocks, layout.block_size, dtype=builder.dtype, device=device),
        torch.empty(table_words(tokens, count), dtype=torch.int32, device=device),
        torch.empty(layout.scratch_floats(tokens), dtype=torch.float32, device=device),
    )


def _in_every_layer(loras: Mapping[str, Lora], builder: Builder) -> StepAdapters:
    """One layer of each kind loads the kernels, and it may be one that no adapter changes."""

    def role(module: str) -> str:
        return re.sub(r"\d+", "", module, count=1)

    by_role = {role(module): lora for module, lora in loras.items()}
    firsts = (next(iter(each.modules)) for each in dense_projections(builder))
    like = {module: by_role[role(module)] for module in firsts if role(module) in by_role}
    return StepAdapters({**like, **loras})
