"""Chooses each layer's parts."""

from torch import Tensor

from .attention import Attention
from .experts import Experts, ExpertsBesideMlp, ExpertsWithShared
from .layer_inputs import LayerEmbeddings, LayerInput
from .mlp import Mlp
from .part import Builder, Part
from .recurrent import GatedDeltaNet


class Layer:
    """A decoder layer's `parts`, in order: one mixes tokens, and the next takes each alone."""

    def __init__(self, layer: Builder, index: int, embeddings: LayerEmbeddings | None) -> None:
        model, earlier = layer.model, len(layer.projections)
        # The layer's last sum takes its scalar.
        scalar = layer.tensor("layer_scalar", 1) if model.traits.layer_scalars else None
        self.parts = [
            _mixer(layer, index),
            _feed_forward(layer, index, None if embeddings else scalar),
        ]
        if embeddings:
            self.parts.append(LayerInput(layer, index, embeddings, scalar))
        matrices = [projection.matrix for projection in layer.projections[earlier:]]
        formats = [
            (each.values.shape, each.kind, each.group, each.order is None) for each in matrices
        ]
        # Equal for layers that launch the same compiled kernels.
        self.variant = (model.windows[index], *map(type, self.parts), *formats)


def _mixer(layer: Builder, index: int) -> Part:
    shape = layer.model.recurrent
    if shape and index in shape.layers:
        return GatedDeltaNet(layer, shape)
    return Attention(layer, index)


def _feed_forward(layer: Builder, index: int, scalar: Tensor | None) -> Part:
    model = layer.model
    experts = model.experts if model.experts and index in model.experts.layers else None
    if experts and not experts.traits.beside_mlp:
        return ExpertsWithShared(layer, experts) if experts.shared_size else Experts(layer, experts)
    width = model.intermediate_size * (2 if model.doubled_mlp and model.shares_cache(index) else 1)
    mlp = Mlp(layer, model.traits.mlp_names, width, scalar)
    return ExpertsBesideMlp(layer, experts, mlp) if experts else mlp
