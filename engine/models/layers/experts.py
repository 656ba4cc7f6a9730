"""A layer's mixture of experts: five launches, whatever the number of experts."""

from typing import NamedTuple

from torch import Tensor

from prong.engine.models.config.experts import ExpertConfig
from prong.engine.models.weights.experts import ExpertWeights
from prong.kernels.experts import Gate, expert_linear
from prong.kernels.linear import linear
from prong.kernels.operands import Staging
from prong.kernels.routing import Routes, combine, route


class Mixture(NamedTuple):
    """Scratch memory, with a row for each token of the largest step."""

    routes: Routes
    logits: Tensor  # float32 [tokens, experts]
    gated: Tensor  # [tokens, chosen, intermediate_size]
    results: Tensor  # [tokens, chosen, hidden_size]

    def route(
        self,
        normed: Tensor,
        experts: ExpertConfig,
        weights: ExpertWeights,
        table: Tensor,
        expert_scales: Tensor | None,
    ) -> None:
        logits = self.logits[: len(normed)]
        gain = normed.shape[1] ** -0.5 if experts.beside_mlp else 1.0
        linear(logits, normed, weights.router, weights.router_bias, table)
        route(logits, self.routes, table, experts.renormalise, gain, expert_scales)

    def mix(
        self,
        out: Tensor,
        normed: Tensor,
        gate: Gate,
        weights: ExpertWeights,
        table: Tensor,
        staging: Staging | None,
        residual: bool,
    ) -> None:
        """`out` may be `normed`."""
        routes, gated, results = self.routes, self.gated[: len(out)], self.results[: len(out)]
        expert_linear(
            gated, normed, weights.gate_up, weights.gate_up_bias, routes, table, gate, staging
        )
        expert_linear(results, gated, weights.down, weights.down_bias, routes, table, None, staging)
        combine(out, results, routes, table, residual)
