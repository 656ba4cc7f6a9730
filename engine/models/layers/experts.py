"""A sparse layer's feed-forward part: five launches, whatever the number of experts."""

import torch
from torch import Tensor

from prong.kernels.experts import Gate, expert_linear
from prong.kernels.gates import gate_by_input
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix
from prong.kernels.operands import Staging
from prong.kernels.routing import combine, route

from ..config.experts import ExpertConfig
from ..config.family import MlpNames
from ..weights.experts import expert_projection
from .mlp import Mlp
from .part import Builder
from .stream import ResidualStream


class _Routed:
    """A router, which is never quantised, and the experts among which it chooses."""

    def __init__(self, layer: Builder, experts: ExpertConfig) -> None:
        traits, hidden, width = experts.traits, layer.model.hidden_size, experts.intermediate_size
        self._experts, self.router = experts, layer.empty(experts.count, hidden)
        # transformers saves it under the second name along with stacked experts.
        names = [f"{layer.prefix}{module}.weight" for module in (traits.router, "mlp.gate")]
        layer.sources.append(lambda checkpoint: [(checkpoint.find(*names), self.router)])
        bias = f"{traits.router}.bias"
        self.router_bias = layer.tensor(bias, experts.count) if traits.biased else None
        gate_up, down = dict.fromkeys(traits.names.gate_up, width), {traits.names.down: hidden}
        self.gate_up = expert_projection(layer, experts, "gate_up_proj", gate_up, hidden)
        self.down = expert_projection(layer, experts, "down_proj", down, width)
        self._logits = layer.scratch("router_logits", experts.count, of=torch.float32)
        self._gated = layer.scratch("experts_gated", experts.chosen, width)
        self._results = layer.scratch("experts_results", experts.chosen, hidden)

    def _route(self, stream: ResidualStream, gain: float, scales: Tensor | None) -> None:
        """Chooses each token's experts by `normed`. The options are `route`'s."""
        logits, routes = stream[self._logits], stream.scratch.routes
        assert routes
        linear(logits, stream.normed, Matrix(self.router), self.router_bias, stream.table)
        route(logits, routes, stream.table, self._experts.renormalise, gain, scales)

    def _results_of(self, stream: ResidualStream, staging: Staging | None) -> Tensor:
        """Runs the chosen experts on `normed`. `staging` is for their first product."""
        routes, table = stream.scratch.routes, stream.table
        assert routes
        gated, results = stream[self._gated], stream[self._results]
        up, down = self.gate_up, self.down
        slope, limit, shift = self._experts.gate
        gate = Gate(slope * stream.activation.slope, limit, shift, stream.activation.bend)
        expert_linear(gated, stream.normed, up.matrix, up.bias, routes, table, gate, staging)
        expert_linear(
            results, gated, down.matrix, down.bias, routes, table, None, stream.scratch.staging
        )
        return results


class Experts(_Routed):
    """A mixture of experts in the MLP's place."""

    def __init__(self, layer: Builder, experts: ExpertConfig) -> None:
        super().__init__(layer, experts)
        self.norm = layer.norm("post_attention_layernorm")

    def forward(self, stream: ResidualStream) -> None:
        staging = stream.norm_for(self.gate_up, self.norm)
        self._route(stream, 1.0, None)
        stream.add_routed(self._results_of(stream, staging))


class ExpertsWithShared(_Routed):
    """A mixture of experts, and one more that every token goes through, behind its own gate."""

    def __init__(self, layer: Builder, experts: ExpertConfig) -> None:
        super().__init__(layer, experts)
        self.mlp = Mlp(layer, MlpNames("mlp.shared_expert"), experts.shared_size, None)
        self.gate = layer.tensor("mlp.shared_expert_gate.weight", 1, layer.model.hidden_size)

    def forward(self, stream: ResidualStream) -> None:
        gated = self.mlp.gated(stream)
        gate_by_input(gated, stream.normed, self.gate, stream.table)
        stream.add(gated, self.mlp.down, None)
        self._route(stream, 1.0, None)
        stream.add_routed(self._results_of(stream, stream.scratch.staging))


class ExpertsBesideMlp(_Routed):
    """Gemma 4's MLP and mixture of experts, each between norms of its own, and then summed."""

    def __init__(self, layer: Builder, experts: ExpertConfig, mlp: Mlp) -> None:
        super().__init__(layer, experts)
        self.mlp, self.mlp_output_norm = mlp, layer.norm("post_feedforward_layernorm_1")
        self.router_norm = layer.tensor("router.scale", layer.model.hidden_size)
        self.expert_scales = layer.tensor("router.per_expert_scale", experts.count)
        self.norm = layer.norm("pre_feedforward_layernorm_2")
        self.output_norm = layer.norm("post_feedforward_layernorm_2")

    def forward(self, stream: ResidualStream) -> None:
        mlp, normed, branch, routes = self.mlp, stream.normed, stream.branch, stream.scratch.routes
        assert routes and mlp.output_norm is not None
        stream.project(normed, mlp.gated(stream), mlp.down)
        stream.norm(self.mlp_output_norm, normed, branch)
        stream.norm(self.router_norm)
        self._route(stream, stream.model.hidden_size**-0.5, self.expert_scales)
        results = self._results_of(stream, stream.norm_for(self.gate_up, self.norm))
        combine(normed, results, routes, stream.table, residual=False)
        stream.add_normed(branch, normed, self.output_norm, None)
        stream.add_normed(stream.hidden, branch, mlp.output_norm, mlp.scalar)
