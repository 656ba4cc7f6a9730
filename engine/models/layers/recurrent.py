"""A Gated DeltaNet layer between its two large matrices: four launches."""

from typing import NamedTuple

from torch import Tensor

from prong.engine.models.weights.recurrent import RecurrentWeights
from prong.kernels.convolution import Projected, convolve
from prong.kernels.delta_rule import delta_rule
from prong.kernels.gates import gated_norm
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix


class Recurrence(NamedTuple):
    """Scratch memory, with a row for each token of the largest step."""

    rates: Tensor  # [tokens, 2 * value_heads]
    mixed: Tensor  # float32 [tokens, mixed_heads, head_dim]
    factors: Tensor  # float32 [tokens, value_heads, 2]
    out: Tensor  # [tokens, value_heads, head_dim]
    places: tuple[Tensor, Tensor]

    def mix(
        self,
        heads: Tensor,
        normed: Tensor,
        weights: RecurrentWeights,
        histories: Tensor,
        states: Tensor,
        side_table: Tensor,
        table: Tensor,
        epsilon: float,
    ) -> Tensor:
        """`heads` is the large projection of `normed`."""
        rates, mixed, factors, out = (
            buffer[: len(normed)] for buffer in (self.rates, self.mixed, self.factors, self.out)
        )
        projected = Projected(heads.unflatten(1, (-1, out.shape[2])), rates, *self.places)
        linear(rates, normed, Matrix(weights.rates), None, table)
        convolve(mixed, factors, projected, weights.filters, histories, side_table, table)
        delta_rule(mixed, factors, states, side_table, table)
        gated_norm(out, mixed, projected, weights.norm, table, epsilon)
        return out
