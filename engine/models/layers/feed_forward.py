"""What follows a layer's attention: its MLP, its experts, and its own embedding."""

from torch import Tensor

from prong.engine.models.layers.stream import ResidualStream, shaped
from prong.engine.models.weights.model import LayerInputs, LayerWeights
from prong.kernels.experts import Gate
from prong.kernels.gates import gate_by_input
from prong.kernels.layer_inputs import gate_layer_input


def feed_forward(stream: ResidualStream, layer: LayerWeights) -> None:
    hidden, normed, branch = stream.hidden, stream.normed, stream.branch
    # A layer's last sum takes its scalar.
    scalar = None if layer.input_gate else layer.scalar
    stream.norm(normed, hidden, layer.mlp_norm)
    if layer.gate_up and layer.down:
        gated = shaped(stream.scratch.gated, stream.tokens, layer.gate_up.out_features // 2)
        stream.project(gated, normed, layer.gate_up, layer.gate_up_bias, gated=True)
        if layer.shared_gate is not None:
            gate_by_input(gated, normed, layer.shared_gate, stream.table)
        if layer.dense_norm is None:
            stream.add(gated, layer.down, layer.down_bias, layer.down_norm, scalar)
        else:
            stream.project(normed, gated, layer.down, layer.down_bias)
            stream.norm(branch, normed, layer.dense_norm)
    if layer.dense_norm is not None:
        stream.norm(normed, hidden, layer.router_norm)
        _route(stream, layer)
        stream.norm(normed, hidden, layer.experts_norm)
        _mix(stream, layer, normed, residual=False)
        stream.add_normed(branch, normed, layer.routed_norm)
        stream.add_normed(hidden, branch, layer.down_norm, scalar)
    elif layer.experts:
        _route(stream, layer)
        _mix(stream, layer, hidden, residual=True)


def _route(stream: ResidualStream, layer: LayerWeights) -> None:
    mixture, experts = stream.scratch.mixture, stream.model.experts
    assert mixture and experts and layer.experts
    mixture.route(stream.normed, experts, layer.experts, stream.table, layer.expert_scales)


def _mix(stream: ResidualStream, layer: LayerWeights, out: Tensor, residual: bool) -> None:
    mixture, experts = stream.scratch.mixture, stream.model.experts
    assert mixture and experts and layer.experts
    slope, limit, shift = experts.gate
    gate = Gate(slope * stream.activation.slope, limit, shift, stream.activation.bend)
    mixture.mix(
        out, stream.normed, gate, layer.experts, stream.table, stream.scratch.staging, residual
    )


def add_layer_input(
    stream: ResidualStream,
    layer: LayerWeights,
    index: int,
    inputs: LayerInputs,
    slot_tokens: Tensor,
) -> None:
    model, scratch = stream.model, stream.scratch
    assert layer.input_gate and layer.input_projection
    gates = shaped(scratch.gated, stream.tokens, model.layer_input_size)
    stream.project(gates, stream.hidden, layer.input_gate, None)
    # The model divides the projection by the root of its depth, which the norm then undoes, but
    # for its epsilon.
    gate_layer_input(
        gates, scratch.layer_inputs, inputs.embedding, inputs.norm, slot_tokens, stream.table,
        index, model.norm_eps * model.hidden_size, stream.activation,
    )  # fmt: skip
    stream.add(gates, layer.input_projection, None, layer.input_norm, layer.scalar)
