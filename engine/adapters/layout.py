"""Where each projection's A and B lie in an adapter's slot."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from prong.kernels.lora import BLOCK_RANKS, scratch_floats

from ..models.weights.allocator import Projection


class Place(NamedTuple):
    """A projection's run of each block of a slot, and how many of the blocks it uses."""

    modules: Mapping[str, int]
    depth: int
    blocks: int
    start: int

    @property
    def size(self) -> int:
        return (len(self.modules) * self.depth + sum(self.modules.values())) * BLOCK_RANKS

    def factors(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Views of memory that is [..., blocks, a block's size], in the shapes of `Lora`."""
        own = memory[..., : self.blocks, self.start : self.start + self.size]
        middle = len(self.modules) * BLOCK_RANKS * self.depth
        a, b = own[..., :middle], own[..., middle:]
        return a.unflatten(-1, (-1, self.depth)), b.unflatten(-1, (-1, BLOCK_RANKS))


class SlotLayout:
    """A slot is a row of blocks, each with 16 ranks of every projection that any adapter changes.

    So an adapter of a lower rank is only the start of a slot.
    """

    def __init__(self, projections: Iterable[Projection], ranks: Mapping[str, int]) -> None:
        """`ranks` has each module's highest."""
        self.places: list[Place] = []
        self.block_size = 0
        for each in projections:
            if blocks := _blocks(max(ranks.get(module, 0) for module in each.modules)):
                place = Place(each.modules, each.matrix.in_features, blocks, self.block_size)
                self.places.append(place)
                self.block_size += place.size
        self.blocks = max(place.blocks for place in self.places)

    def scratch_floats(self, tokens: int) -> int:
        return max(
            scratch_floats(tokens, place.depth, len(place.modules), place.blocks)
            for place in self.places
        )

    def pack(self, factors: Mapping[str, tuple[Tensor, Tensor]], dtype: torch.dtype) -> Tensor:
        """One adapter's blocks, on the host, from each module's A and B."""
        blocks = _blocks(max(len(a) for a, _ in factors.values()))
        packed = torch.zeros(blocks, self.block_size, dtype=dtype, device="cpu")
        for place in self.places:
            a, b = place.factors(packed)
            parts = a.split(BLOCK_RANKS, 1), b.split(list(place.modules.values()), 1)
            for module, to_a, to_b in zip(place.modules, *parts, strict=True):
                if module in factors:
                    _fill(to_a, factors[module][0])
                    _fill(to_b.mT, factors[module][1].T)
        return packed


def _blocks(rank: int) -> int:
    return -(-rank // BLOCK_RANKS)


def _fill(blocks: Tensor, ranks: Tensor) -> None:
    for block, some in zip(blocks, ranks.split(BLOCK_RANKS), strict=False):
        block[: len(some)] = some
