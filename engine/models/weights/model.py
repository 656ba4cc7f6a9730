"""The decoder's tensors, and where each comes from in a checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from prong.engine.checkpoint.tensors import Fill, StoredTensor, list_tensors, same_contents
from prong.engine.checkpoint.text_model import plain_name
from prong.engine.errors import StartupError
from prong.engine.models.config.description import ModelDescription
from prong.engine.models.weights.experts import (
    ExpertWeights,
    allocate_experts,
    expert_fills,
    unstacked,
)
from prong.engine.models.weights.matrices import Parts, allocate_matrix, matrix_fills, scheme_of
from prong.engine.models.weights.modules import (
    BARE_NAMES,
    has_shared_expert,
    inner_size,
    is_routed,
    layer_modules,
    layer_name,
    recurrent_shape,
)
from prong.engine.models.weights.recurrent import (
    RecurrentWeights,
    allocate_recurrent,
    recurrent_fills,
)
from prong.kernels.matrix import Matrix

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


@dataclass
class LayerWeights:
    """`qkv` and `gate_up` stack their parts' rows in order. In a `recurrent` layer, `qkv` and
    `output` are its own. Beside `experts`, any `gate_up` and `down` serve every token."""

    attention_norm: Tensor
    qkv: Matrix
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    sinks: Tensor | None
    recurrent: RecurrentWeights | None
    output: Matrix
    output_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Matrix | None
    gate_up_bias: Tensor | None
    down: Matrix | None
    down_bias: Tensor | None
    shared_gate: Tensor | None
    experts: ExpertWeights | None
    # On what attention and the MLP add.
    output_norm: Tensor | None
    down_norm: Tensor | None
    # With experts beside the MLP: on its result, the router's input, and theirs and their result.
    dense_norm: Tensor | None
    router_norm: Tensor | None
    experts_norm: Tensor | None
    routed_norm: Tensor | None
    expert_scales: Tensor | None
    # Into and out of the layer's own embedding.
    input_gate: Matrix | None
    input_projection: Matrix | None
    input_norm: Tensor | None
    scalar: Tensor | None

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Matrix)}


class LayerInputs(NamedTuple):
    """Every layer's own embedding, side by side, and what is added to it from the main one."""

    embedding: Tensor
    projection: Matrix
    norm: Tensor


@dataclass
class Weights:
    embedding: Tensor
    layers: list[LayerWeights]
    norm: Tensor
    # The embedding itself when they are tied.
    head: Tensor
    # Rounded to the weights' dtype, as in training.
    embedding_gain: float
    layer_inputs: LayerInputs | None


def allocate_weights(
    description: ModelDescription, dtype: torch.dtype, device: torch.device | str
) -> Weights:
    hidden, inputs = description.hidden_size, description.layer_input_size

    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def layer(index: int) -> LayerWeights:
        modules = layer_modules(description, index)

        def matrix(name: str, depth: int) -> Matrix:
            scheme = scheme_of(description.quantisation, modules[name])
            return allocate_matrix(scheme, modules[name], depth, dtype, device)

        def vector(name: str, wanted: bool) -> Tensor | None:
            return empty(sum(modules[name].values())) if wanted and name in modules else None

        routed, inner = is_routed(description, index), inner_size(description, index)
        shape = recurrent_shape(description, index)
        heads = shape.value_heads if shape else description.heads
        head_dim = (shape or description.head_shape(description.windows[index])).head_dim
        experts = description.experts
        beside = experts.count if experts and experts.beside_mlp else 0
        return LayerWeights(
            attention_norm=empty(hidden),
            qkv=matrix("qkv", hidden),
            qkv_bias=vector("qkv", description.qkv_bias and not shape),
            q_norm=vector("q_norm", description.qk_norm),
            k_norm=vector("k_norm", description.qk_norm),
            sinks=empty(description.heads) if description.attention_sinks else None,
            recurrent=allocate_recurrent(shape, hidden, dtype, device) if shape else None,
            output=matrix("output", heads * head_dim),
            output_bias=vector("output", description.output_bias and not shape),
            mlp_norm=empty(hidden),
            gate_up=matrix("gate_up", hidden) if inner else None,
            gate_up_bias=vector("gate_up", description.mlp_bias),
            down=matrix("down", inner) if inner else None,
            down_bias=vector("down", description.mlp_bias),
            shared_gate=empty(1, hidden) if has_shared_expert(description, index) else None,
            experts=allocate_experts(description, layer_name(index), dtype, device)
            if routed
            else None,
            output_norm=vector("output_norm", description.branch_norms),
            down_norm=vector("down_norm", description.branch_norms),
            dense_norm=empty(hidden) if beside else None,
            router_norm=empty(hidden) if beside else None,
            experts_norm=empty(hidden) if beside else None,
            routed_norm=empty(hidden) if beside else None,
            expert_scales=empty(beside) if beside else None,
            input_gate=matrix("input_gate", hidden) if inputs else None,
            input_projection=matrix("input_projection", inputs) if inputs else None,
            input_norm=empty(hidden) if inputs else None,
            scalar=empty(1) if description.layer_scalars else None,
        )

    def layer_inputs() -> LayerInputs:
        parts = _input_modules(description)
        scheme = scheme_of(description.quantisation, parts)
        projection = allocate_matrix(scheme, parts, hidden, dtype, device)
        return LayerInputs(
            empty(description.vocab_size, projection.out_features), projection, empty(inputs)
        )

    embedding = empty(description.vocab_size, hidden)
    gain = hidden**0.5 if description.scaled_embedding else 1.0
    return Weights(
        embedding=embedding,
        layers=[layer(index) for index in range(description.layers)],
        norm=empty(hidden),
        head=embedding if description.tied_embeddings else empty(*embedding.shape),
        embedding_gain=torch.tensor(gain, dtype=dtype, device="cpu").item(),
        layer_inputs=layer_inputs() if inputs else None,
    )


def weight_bytes(description: ModelDescription, dtype: torch.dtype) -> int:
    weights = allocate_weights(description, dtype, "meta")
    tensors = [tensor for _, tensor in _plain_parts(weights, description)]
    tensors += weights.layer_inputs.projection.tensors if weights.layer_inputs else []
    for layer in weights.layers:
        tensors += [tensor for matrix in layer.matrices.values() for tensor in matrix.tensors]
        tensors += layer.experts.tensors if layer.experts else []
        tensors += layer.recurrent.tensors if layer.recurrent else []
    return sum(tensor.nbytes for tensor in tensors)


def locate_weights(
    weights: Weights, description: ModelDescription, files: Sequence[Path]
) -> list[Fill]:
    """The copies that fill `weights`.

    As in transformers, a checkpoint that claims tied embeddings but stores a different head gets
    that head: `weights.head` is then a new tensor, which `weight_bytes` did not count.
    """
    stored = {plain_name(name): tensor for name, tensor in list_tensors(files).items()}
    if weights.head is weights.embedding and _HEAD in stored:
        if _EMBEDDING not in stored:
            stored[_EMBEDDING] = stored[_HEAD]
        elif not same_contents(stored[_EMBEDDING], stored[_HEAD]):
            weights.head = torch.empty_like(weights.embedding)

    def find(*names: str) -> StoredTensor:
        for name in names:
            if name in stored:
                return stored[name]
        raise StartupError(f"the checkpoint has no tensor {names[0]}, which config.json implies")

    fills: list[Fill] = [(find(name), part) for name, part in _plain_parts(weights, description)]
    if weights.layer_inputs:
        parts = _input_modules(description)
        scheme = scheme_of(description.quantisation, parts)
        fills += matrix_fills(scheme, parts, weights.layer_inputs.projection, find)
    for index, layer in enumerate(weights.layers):
        modules = layer_modules(description, index)
        for name, matrix in layer.matrices.items():
            scheme = scheme_of(description.quantisation, modules[name])
            fills += matrix_fills(scheme, modules[name], matrix, find)
        if layer.recurrent:
            fills += recurrent_fills(description, layer_name(index), layer.recurrent, find)
        if layer.experts:
            stored |= dict(unstacked(description, layer_name(index), stored))
            fills += expert_fills(description, layer_name(index), layer.experts, find)
    return fills


def _input_modules(description: ModelDescription) -> Parts:
    return {"model.per_layer_model_projection": description.layers * description.layer_input_size}


def _plain_parts(weights: Weights, description: ModelDescription) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint's name for all that is never quantised, with the view that it fills."""
    yield _EMBEDDING, weights.embedding
    yield "model.norm.weight", weights.norm
    if weights.head is not weights.embedding:
        yield _HEAD, weights.head
    if weights.layer_inputs:
        yield "model.embed_tokens_per_layer.weight", weights.layer_inputs.embedding
        yield "model.per_layer_projection_norm.weight", weights.layer_inputs.norm

    for index, layer in enumerate(weights.layers):
        for field, name in BARE_NAMES.items():
            if (tensor := getattr(layer, field)) is not None:
                yield f"{layer_name(index)}.{name}", tensor
        for field, parts in layer_modules(description, index).items():
            for kind, name in (("weight", field), ("bias", f"{field}_bias")):
                if isinstance(fused := getattr(layer, name, None), Tensor):
                    names = [f"{module}.{kind}" for module in parts]
                    yield from zip(names, fused.split(list(parts.values())), strict=True)
