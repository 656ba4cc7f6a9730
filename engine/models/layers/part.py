"""What a layer's parts have in common, and how each declares the memory that it needs."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

from ..weights.allocator import WeightAllocator
from .memory import Buffer
from .stream import ResidualStream

CacheKind = Literal["full", "window", "recurrent"]


class Part(Protocol):
    """A piece of a layer. Its constructor asks a `Builder` for weights, scratch and cache."""

    def forward(self, stream: ResidualStream) -> None:
        """Reads the hidden states and adds to them, with the same launches at every step."""


@dataclass(frozen=True)
class Builder(WeightAllocator):
    """Allocates parts' weights, and tallies their scratch and cache for `allocate_buffers`."""

    # The largest claim of each name.
    claims: dict[str, Buffer] = field(default_factory=dict)
    cached_layers: Counter[CacheKind] = field(default_factory=Counter)

    def scratch(self, name: str, *shape: int, of: torch.dtype | None = None) -> Buffer:
        claim = Buffer(name, shape, of or self.dtype)
        if math.prod(shape) > math.prod(self.claims.setdefault(name, claim).shape):
            self.claims[name] = claim
        return claim

    def cache_place(self, kind: CacheKind, shared: bool = False) -> int:
        """A layer's index in the cache of its kind: a new one, or if `shared` the last one."""
        self.cached_layers[kind] += not shared
        return self.cached_layers[kind] - 1

    def branch_norm(self, module: str) -> Tensor | None:
        """The norm on what a part adds, in a family that has such norms."""
        return self.norm(module) if self.model.traits.branch_norms else None
