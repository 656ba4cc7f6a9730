"""One step's hidden states, and the ways in which layers read them and add to them."""

import math
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from prong.engine.models.config.description import ModelDescription
from prong.engine.models.layers.experts import Mixture
from prong.engine.models.layers.recurrent import Recurrence
from prong.kernels.activation import GELU, SILU
from prong.kernels.attention import Partials
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix
from prong.kernels.norm import add_normed, rms_norm
from prong.kernels.operands import Staging


@dataclass(frozen=True)
class Activations:
    """Scratch memory, with a row for each token of the largest step."""

    hidden: Tensor
    normed: Tensor
    # From here on, as wide as any layer needs.
    qkv: Tensor  # [tokens, heads + 2 * kv_heads, head_dim]
    attended: Tensor  # [tokens, heads, head_dim]
    gated: Tensor
    # A projection that is not laid out as `qkv` is.
    projected: Tensor
    # What a layer will add, while it waits for its norm.
    branch: Tensor
    layer_inputs: Tensor  # [tokens, layers * layer_input_size]
    partials: Partials
    staging: Staging | None
    mixture: Mixture | None
    recurrence: Recurrence | None


def shaped(buffer: Tensor, *shape: int) -> Tensor:
    return buffer.view(-1)[: math.prod(shape)].view(shape)


class ResidualStream:
    def __init__(
        self, model: ModelDescription, scratch: Activations, table: Tensor, tokens: int
    ) -> None:
        self.model, self.scratch, self.table, self.tokens = model, scratch, table, tokens
        self.hidden, self.normed = scratch.hidden[:tokens], scratch.normed[:tokens]
        self.branch = scratch.branch[:tokens]
        self.activation = GELU if model.activation == "gelu" else SILU
        self.project = partial(
            linear, table=table, staging=scratch.staging, activation=self.activation
        )

    def norm(self, out: Tensor, x: Tensor, scale: Tensor | None, drawn: bool = False) -> None:
        assert scale is not None
        rms_norm(out, x, scale, self.table, self.model.norm_eps, drawn, self.model.norm_offset)

    def add_normed(
        self, out: Tensor, x: Tensor, scale: Tensor | None, scalar: Tensor | None = None
    ) -> None:
        assert scale is not None
        add_normed(out, x, scale, self.table, self.model.norm_eps, self.model.norm_offset, scalar)

    def add(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        norm: Tensor | None,
        scalar: Tensor | None = None,
    ) -> None:
        """Adds a projection of x to the hidden states, through a norm if there is one."""
        if norm is None:
            self.project(self.hidden, x, weight, bias, residual=True)
        else:
            self.project(self.branch, x, weight, bias)
            self.add_normed(self.hidden, self.branch, norm, scalar)
