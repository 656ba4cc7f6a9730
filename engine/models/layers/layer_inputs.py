"""Gemma 4's per-layer embeddings."""

from torch import Tensor

from prong.kernels.layer_inputs import gate_layer_input

from .part import Builder
from .stream import ResidualStream


class LayerEmbeddings:
    """Every layer's own embedding, side by side, and a projection of the main one for each."""

    def __init__(self, body: Builder) -> None:
        model, width = body.model, body.model.layers * body.model.layer_input_size
        self.embedding = body.tensor("embed_tokens_per_layer.weight", model.vocab_size, width)
        self.projection = body.projection({"per_layer_model_projection": width}, model.hidden_size)
        self.norm = body.norm("per_layer_projection_norm", model.layer_input_size)
        self.projected = body.scratch("layer_inputs", width)

    def forward(self, stream: ResidualStream) -> None:
        stream.project(stream[self.projected], stream.hidden, self.projection)


class LayerInput:
    """A layer's last part: it adds the layer's own embedding, gated by the hidden states."""

    def __init__(
        self, layer: Builder, index: int, embeddings: LayerEmbeddings, scalar: Tensor | None
    ) -> None:
        hidden, width = layer.model.hidden_size, layer.model.layer_input_size
        self.gate = layer.projection({"per_layer_input_gate": width}, hidden)
        self.output = layer.projection({"per_layer_projection": hidden}, width)
        self.output_norm, self.scalar = layer.norm("post_per_layer_input_norm"), scalar
        self._index, self._embeddings = index, embeddings
        self._gates = layer.scratch("gated", width)

    def forward(self, stream: ResidualStream) -> None:
        model, inputs, slot_tokens = stream.model, self._embeddings, stream.cache.slot_tokens
        gates = stream.project(stream[self._gates], stream.hidden, self.gate)
        # The model divides the projection by the root of its depth, which the norm then undoes,
        # but for its epsilon.
        gate_layer_input(
            gates, stream[inputs.projected], inputs.embedding, inputs.norm, slot_tokens,
            stream.table, self._index, model.norm_eps * model.hidden_size, stream.activation,
        )  # fmt: skip
        stream.add(gates, self.output, self.output_norm, self.scalar)
