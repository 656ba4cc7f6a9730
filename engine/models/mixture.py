"""A layer's mixture of experts: five launches, whatever the number of experts."""

from typing import NamedTuple

from torch import Tensor

from prong.engine.models.expert_settings import Experts
from prong.engine.models.expert_weights import ExpertWeights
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

    def add(
        self,
        hidden: Tensor,
        normed: Tensor,
        experts: Experts,
        weights: ExpertWeights,
        table: Tensor,
        staging: Staging | None,
    ) -> None:
        tokens, routes = len(hidden), self.routes
        logits, gated, results = self.logits[:tokens], self.gated[:tokens], self.results[:tokens]
        linear(logits, normed, weights.router, weights.router_bias, table)
        route(logits, routes, table, experts.renormalise)
        expert_linear(
            gated, normed, weights.gate_up, weights.gate_up_bias, routes, table,
            Gate(*experts.gate), staging,
        )  # fmt: skip
        expert_linear(results, gated, weights.down, weights.down_bias, routes, table, None, staging)
        combine(hidden, results, routes, table)
