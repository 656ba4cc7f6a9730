"""The decoder's tensors, and where each comes from in a checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from prong.engine.errors import StartupError
from prong.engine.models.checkpoint import Fill, StoredTensor, list_tensors, same_contents
from prong.engine.models.description import ModelDescription
from prong.engine.models.expert_weights import (
    ExpertWeights,
    allocate_experts,
    expert_fills,
    unstacked,
)
from prong.engine.models.matrices import Parts, allocate_matrix, matrix_fills, scheme_of
from prong.engine.models.recurrent_settings import Recurrent
from prong.engine.models.recurrent_weights import (
    RecurrentWeights,
    allocate_recurrent,
    recurrent_fills,
    recurrent_modules,
)
from prong.engine.models.text_model import plain_name
from prong.kernels.matrix import Matrix

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


@dataclass
class LayerWeights:
    """`qkv` and `gate_up` stack their parts' rows in order. In a `recurrent` layer, `qkv` and
    `output` are its own. Beside `experts`, any `gate_up` and `down` are a shared expert's."""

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

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Matrix)}


@dataclass
class Weights:
    embedding: Tensor
    layers: list[LayerWeights]
    norm: Tensor
    # The embedding itself when they are tied.
    head: Tensor


def allocate_weights(
    description: ModelDescription, dtype: torch.dtype, device: torch.device | str
) -> Weights:
    hidden = description.hidden_size

    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def layer(index: int) -> LayerWeights:
        modules = _modules(description, index)

        def matrix(name: str, depth: int) -> Matrix:
            scheme = scheme_of(description.quantisation, modules[name])
            return allocate_matrix(scheme, modules[name], depth, dtype, device)

        def vector(name: str, wanted: bool) -> Tensor | None:
            return empty(sum(modules[name].values())) if wanted and name in modules else None

        routed, inner = _is_routed(description, index), _inner_size(description, index)
        shape = _recurrent(description, index)
        heads = shape.value_heads if shape else description.heads
        return LayerWeights(
            attention_norm=empty(hidden),
            qkv=matrix("qkv", hidden),
            qkv_bias=vector("qkv", description.qkv_bias and not shape),
            q_norm=vector("q_norm", description.qk_norm),
            k_norm=vector("k_norm", description.qk_norm),
            sinks=empty(description.heads) if description.attention_sinks else None,
            recurrent=allocate_recurrent(shape, hidden, dtype, device) if shape else None,
            output=matrix("output", heads * (shape or description).head_dim),
            output_bias=vector("output", description.output_bias and not shape),
            mlp_norm=empty(hidden),
            gate_up=matrix("gate_up", hidden) if inner else None,
            gate_up_bias=vector("gate_up", description.mlp_bias),
            down=matrix("down", inner) if inner else None,
            down_bias=vector("down", description.mlp_bias),
            shared_gate=empty(1, hidden) if routed and inner else None,
            experts=allocate_experts(description, _layer(index), dtype, device) if routed else None,
        )

    embedding = empty(description.vocab_size, hidden)
    return Weights(
        embedding=embedding,
        layers=[layer(index) for index in range(description.layers)],
        norm=empty(hidden),
        head=embedding if description.tied_embeddings else empty(*embedding.shape),
    )


def weight_bytes(description: ModelDescription, dtype: torch.dtype) -> int:
    weights = allocate_weights(description, dtype, "meta")
    tensors = [tensor for _, tensor in _plain_parts(weights, description)]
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
    for index, layer in enumerate(weights.layers):
        modules = _modules(description, index)
        for name, matrix in layer.matrices.items():
            scheme = scheme_of(description.quantisation, modules[name])
            fills += matrix_fills(scheme, modules[name], matrix, find)
        if layer.recurrent:
            fills += recurrent_fills(description, _layer(index), layer.recurrent, find)
        if layer.experts:
            stored |= dict(unstacked(description, _layer(index), stored))
            fills += expert_fills(description, _layer(index), layer.experts, find)
    return fills


def _layer(index: int) -> str:
    return f"model.layers.{index}"


def _is_routed(description: ModelDescription, index: int) -> bool:
    return description.experts is not None and index in description.experts.layers


def _inner_size(description: ModelDescription, index: int) -> int:
    """Of the MLP that all of a layer's tokens go through."""
    if description.experts and _is_routed(description, index):
        return description.experts.shared_size
    return description.intermediate_size


def _recurrent(description: ModelDescription, index: int) -> Recurrent | None:
    shape = description.recurrent
    return shape if shape and index in shape.layers else None


def _attention_modules(description: ModelDescription) -> dict[str, Parts]:
    size = description.head_dim
    queries = description.heads * size * (1 + description.output_gate)
    keys = description.kv_heads * size
    return {
        "qkv": {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys},
        "q_norm": {"self_attn.q_norm": size},
        "k_norm": {"self_attn.k_norm": size},
        "output": {"self_attn.o_proj": description.hidden_size},
    }


def _modules(description: ModelDescription, index: int) -> dict[str, Parts]:
    """The checkpoint's modules behind each of a layer's fields."""
    hidden, inner = description.hidden_size, _inner_size(description, index)
    shape = _recurrent(description, index)
    mlp = "mlp.shared_expert" if _is_routed(description, index) else "mlp"
    fields = {
        "attention_norm": {"input_layernorm": hidden},
        **(recurrent_modules(shape, hidden) if shape else _attention_modules(description)),
        "mlp_norm": {"post_attention_layernorm": hidden},
        "gate_up": {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner},
        "down": {f"{mlp}.down_proj": hidden},
        "shared_gate": {"mlp.shared_expert_gate": 1},
    }
    return {
        field: {f"{_layer(index)}.{module}": rows for module, rows in parts.items()}
        for field, parts in fields.items()
    }


def _plain_parts(weights: Weights, description: ModelDescription) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint's name for all that is never quantised, with the view that it fills."""
    yield _EMBEDDING, weights.embedding
    yield "model.norm.weight", weights.norm
    if weights.head is not weights.embedding:
        yield _HEAD, weights.head

    for index, layer in enumerate(weights.layers):
        if layer.sinks is not None:
            yield f"{_layer(index)}.self_attn.sinks", layer.sinks
        for field, parts in _modules(description, index).items():
            for kind, name in (("weight", field), ("bias", f"{field}_bias")):
                if isinstance(fused := getattr(layer, name, None), Tensor):
                    names = [f"{module}.{kind}" for module in parts]
                    yield from zip(names, fused.split(list(parts.values())), strict=True)
