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
from prong.kernels.matrix import Matrix

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


@dataclass
class LayerWeights:
    """`qkv` and `gate_up` stack their parts' rows in order. A layer with `experts` has no
    `gate_up` or `down` of its own."""

    attention_norm: Tensor
    qkv: Matrix
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    sinks: Tensor | None
    output: Matrix
    output_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Matrix | None
    gate_up_bias: Tensor | None
    down: Matrix | None
    down_bias: Tensor | None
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
    hidden, inner = description.hidden_size, description.intermediate_size
    qkv_rows = _qkv_rows(description)

    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def layer(index: int) -> LayerWeights:
        def matrix(name: str, depth: int) -> Matrix:
            parts = _modules(description, index)[name]
            scheme = scheme_of(description.quantisation, parts)
            return allocate_matrix(scheme, parts, depth, dtype, device)

        routed = description.experts is not None and index in description.experts.layers
        return LayerWeights(
            attention_norm=empty(hidden),
            qkv=matrix("qkv", hidden),
            qkv_bias=empty(sum(qkv_rows)) if description.qkv_bias else None,
            q_norm=empty(description.head_dim) if description.qk_norm else None,
            k_norm=empty(description.head_dim) if description.qk_norm else None,
            sinks=empty(description.heads) if description.attention_sinks else None,
            output=matrix("output", qkv_rows[0]),
            output_bias=empty(hidden) if description.output_bias else None,
            mlp_norm=empty(hidden),
            gate_up=None if routed else matrix("gate_up", hidden),
            gate_up_bias=empty(2 * inner) if description.mlp_bias else None,
            down=None if routed else matrix("down", inner),
            down_bias=empty(hidden) if description.mlp_bias else None,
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
    return sum(tensor.nbytes for tensor in tensors)


def locate_weights(
    weights: Weights, description: ModelDescription, files: Sequence[Path]
) -> list[Fill]:
    """The copies that fill `weights`.

    As in transformers, a checkpoint that claims tied embeddings but stores a different head gets
    that head: `weights.head` is then a new tensor, which `weight_bytes` did not count.
    """
    stored = list_tensors(files)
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
        if layer.experts:
            stored |= dict(unstacked(description, _layer(index), stored))
            fills += expert_fills(description, _layer(index), layer.experts, find)
    return fills


def _layer(index: int) -> str:
    return f"model.layers.{index}"


def _qkv_rows(description: ModelDescription) -> list[int]:
    kv_rows = description.kv_heads * description.head_dim
    return [description.heads * description.head_dim, kv_rows, kv_rows]


def _modules(description: ModelDescription, index: int) -> dict[str, Parts]:
    """The checkpoint's modules behind each of a layer's fields."""
    q_rows, k_rows, v_rows = _qkv_rows(description)
    hidden, inner = description.hidden_size, description.intermediate_size
    fields = {
        "attention_norm": {"input_layernorm": hidden},
        "qkv": {"self_attn.q_proj": q_rows, "self_attn.k_proj": k_rows, "self_attn.v_proj": v_rows},
        "q_norm": {"self_attn.q_norm": description.head_dim},
        "k_norm": {"self_attn.k_norm": description.head_dim},
        "output": {"self_attn.o_proj": hidden},
        "mlp_norm": {"post_attention_layernorm": hidden},
        "gate_up": {"mlp.gate_proj": inner, "mlp.up_proj": inner},
        "down": {"mlp.down_proj": hidden},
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
