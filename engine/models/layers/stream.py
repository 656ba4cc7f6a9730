"""One step's hidden states, and the ways in which layers read them and add to them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from prong.kernels.activation import GELU, SILU
from prong.kernels.linear import linear
from prong.kernels.norm import add_normed, rms_norm

from ..config.description import ModelDescription
from ..weights.allocator import Projection
from .memory import Buffer, Cache, Scratch


@dataclass
class ResidualStream:
    """What a part's `forward` is given. The table holds at most `tokens` tokens."""

    model: ModelDescription
    cache: Cache
    scratch: Scratch
    # The rope table of each window's layers.
    angles: Mapping[int, Tensor]
    segment: int
    table: Tensor
    tokens: int

    def __post_init__(self) -> None:
        buffers = self.scratch.buffers
        self.hidden = buffers["hidden"][: self.tokens]
        self.normed = buffers["normed"][: self.tokens]
        # What a part will add, while it waits for its norm.
        self.branch = buffers["branch"][: self.tokens]
        self.activation = GELU if self.model.activation == "gelu" else SILU

    def __getitem__(self, claim: Buffer) -> Tensor:
        """The scratch memory that a part claimed, with a row for each token."""
        shape = (self.tokens, *claim.shape)
        return self.scratch.buffers[claim.name].view(-1)[: math.prod(shape)].view(shape)

    def norm(self, scale: Tensor, x: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Normalises the hidden states into `normed`, or else x into `out`."""
        x, out = self.hidden if x is None else x, self.normed if out is None else out
        model = self.model
        rms_norm(out, x, scale, self.table, model.norm_eps, offset=model.traits.norm_offset)
        return out

    def project(self, out: Tensor, x: Tensor, by: Projection, **options: Any) -> Tensor:
        """Every dense projection goes through here. The options are `linear`'s."""
        options |= {"staging": self.scratch.staging, "activation": self.activation}
        linear(out, x, by.matrix, by.bias, self.table, **options)
        return out

    def add_normed(self, out: Tensor, x: Tensor, scale: Tensor, scalar: Tensor | None) -> None:
        model = self.model
        add_normed(out, x, scale, self.table, model.norm_eps, model.traits.norm_offset, scalar)

    def add(
        self, x: Tensor, by: Projection, norm: Tensor | None, scalar: Tensor | None = None
    ) -> None:
        """Adds a projection of x to the hidden states. With a `norm` it goes through that, and
        `scalar` then multiplies the sum."""
        if norm is None:
            self.project(self.hidden, x, by, residual=True, gain=self.model.residual_multiplier)
        else:
            self.add_normed(self.hidden, self.project(self.branch, x, by), norm, scalar)
