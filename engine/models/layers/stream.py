"""One step's hidden states, and the ways in which layers read them and add to them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from prong.kernels.activation import GELU, SILU
from prong.kernels.attention_tiles import Height
from prong.kernels.linear import linear
from prong.kernels.lora import Lora, shrink
from prong.kernels.norm import add_normed, rms_norm
from prong.kernels.operands import Staging, filled_by_norm
from prong.kernels.routing import NextNorm, combine

from ..config.description import ModelDescription
from ..weights.allocator import Projection
from .memory import Buffer, Cache, Scratch


@dataclass(frozen=True, eq=False, repr=False)
class StepAdapters:
    """The LoRA adapters of a step's tokens, by the first module of each projection with any."""

    by_module: Mapping[str, Lora]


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
    # Of attention's tile.
    height: Height
    adapters: StepAdapters | None = None

    def __post_init__(self) -> None:
        buffers = self.scratch.buffers
        self._hidden = buffers["hidden"][: self.tokens]
        self.normed = buffers["normed"][: self.tokens]
        # What a part will add, while it waits for its norm.
        self.branch = buffers["branch"][: self.tokens]
        self.activation = GELU if self.model.activation == "gelu" else SILU
        # Experts' results, which wait so that the next norm can add them in its own launch.
        self._unsummed: Tensor | None = None

    @property
    def hidden(self) -> Tensor:
        self.settle()
        return self._hidden

    def add_routed(self, results: Tensor) -> None:
        """Adds experts' results to the hidden states, by the scratch memory's routes."""
        self._unsummed = results

    def settle(self, norm: NextNorm | None = None) -> None:
        """Launches the sum that `add_routed` has left waiting, if any."""
        results, self._unsummed, routes = self._unsummed, None, self.scratch.routes
        if results is not None and routes:
            combine(self._hidden, results, routes, self.table, norm=norm)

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

    def norm_for(self, by: Projection, scale: Tensor) -> Staging | None:
        """Normalises the hidden states into `normed`. Returns the staging for its product `by`."""
        out, epsilon, offset = self.normed, self.model.norm_eps, self.model.traits.norm_offset
        filled = filled_by_norm(self.scratch.staging, out, by.matrix)
        if self._unsummed is None:
            rms_norm(out, self._hidden, scale, self.table, epsilon, False, offset, filled)
        else:
            self.settle(NextNorm(out, scale, epsilon, offset, filled))
        return filled or self.scratch.staging

    def project(self, out: Tensor, x: Tensor, by: Projection, **options: Any) -> Tensor:
        """Every dense projection goes through here. The options are `linear`'s."""
        options = {"staging": self.scratch.staging, "activation": self.activation} | options
        if self.adapters and (lora := self.adapters.by_module.get(next(iter(by.modules)))):
            shrink(x, lora)
            options["lora"] = lora
        linear(out, x, by.matrix, by.bias, self.table, **options)
        return out

    def project_normed(self, out: Tensor, scale: Tensor, by: Projection, **options: Any) -> Tensor:
        """Projects the normalised hidden states, which it leaves in `normed`."""
        return self.project(out, self.normed, by, staging=self.norm_for(by, scale), **options)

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
