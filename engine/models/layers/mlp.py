"""A dense layer's feed-forward part."""

from torch import Tensor

from ..config.family import MlpNames
from .part import Builder
from .stream import ResidualStream


class Mlp:
    """down(activation(gate(x)) * up(x)), where x is the normalised hidden states.

    `scalar` multiplies the hidden states once that is added.
    """

    def __init__(self, layer: Builder, names: MlpNames, width: int, scalar: Tensor | None) -> None:
        model, own = layer.model, layer.under(names.module)
        before = "pre_feedforward" if model.traits.branch_norms else "post_attention"
        self.norm = layer.norm(f"{before}_layernorm")
        modules = dict.fromkeys(names.gate_up, 2 * width // len(names.gate_up))
        self.gate_up = own.projection(modules, model.hidden_size, model.mlp_bias)
        self.down = own.projection({names.down: model.hidden_size}, width, model.mlp_bias)
        self.output_norm, self.scalar = layer.branch_norm("post_feedforward_layernorm"), scalar
        self._gated = layer.scratch("gated", width)

    def gated(self, stream: ResidualStream) -> Tensor:
        """The input of `down`. It leaves x in the stream's `normed`."""
        return stream.project_normed(stream[self._gated], self.norm, self.gate_up, gated=True)

    def forward(self, stream: ResidualStream) -> None:
        stream.add(self.gated(stream), self.down, self.output_norm, self.scalar)
