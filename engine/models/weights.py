"""The decoder's tensors, and where each comes from in a checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from prong.engine.errors import StartupError
from prong.engine.models.checkpoint import StoredTensor, list_tensors, same_contents
from prong.engine.models.description import ModelDescription

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


@dataclass
class LayerWeights:
    """Matrices are contiguous [out, in]. `qkv` and `gate_up` stack their parts' rows in order."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    output: Tensor
    output_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Tensor
    gate_up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None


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

    def layer() -> LayerWeights:
        return LayerWeights(
            attention_norm=empty(hidden),
            qkv=empty(sum(qkv_rows), hidden),
            qkv_bias=empty(sum(qkv_rows)) if description.qkv_bias else None,
            q_norm=empty(description.head_dim) if description.qk_norm else None,
            k_norm=empty(description.head_dim) if description.qk_norm else None,
            output=empty(hidden, qkv_rows[0]),
            output_bias=empty(hidden) if description.output_bias else None,
            mlp_norm=empty(hidden),
            gate_up=empty(2 * inner, hidden),
            gate_up_bias=empty(2 * inner) if description.mlp_bias else None,
            down=empty(hidden, inner),
            down_bias=empty(hidden) if description.mlp_bias else None,
        )

    embedding = empty(description.vocab_size, hidden)
    return Weights(
        embedding=embedding,
        layers=[layer() for _ in range(description.layers)],
        norm=empty(hidden),
        head=embedding if description.tied_embeddings else empty(*embedding.shape),
    )


def weight_bytes(description: ModelDescription, dtype: torch.dtype) -> int:
    weights = allocate_weights(description, dtype, "meta")
    return sum(tensor.nbytes for _, tensor in _named_parts(weights, description))


def locate_weights(
    weights: Weights, description: ModelDescription, files: Sequence[Path]
) -> list[tuple[StoredTensor, Tensor]]:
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

    def find(name: str) -> StoredTensor:
        if name not in stored:
            raise StartupError(f"the checkpoint has no tensor {name}, which config.json implies")
        return stored[name]

    return [(find(name), part) for name, part in _named_parts(weights, description)]


def _qkv_rows(description: ModelDescription) -> list[int]:
    kv_rows = description.kv_heads * description.head_dim
    return [description.heads * description.head_dim, kv_rows, kv_rows]


def _named_parts(weights: Weights, description: ModelDescription) -> Iterator[tuple[str, Tensor]]:
    """Each checkpoint name, with the view that it fills."""
    yield _EMBEDDING, weights.embedding
    yield "model.norm.weight", weights.norm
    if weights.head is not weights.embedding:
        yield _HEAD, weights.head

    q_rows, k_rows, v_rows = _qkv_rows(description)
    hidden, inner = description.hidden_size, description.intermediate_size
    qkv = {"self_attn.q_proj": q_rows, "self_attn.k_proj": k_rows, "self_attn.v_proj": v_rows}
    for index, layer in enumerate(weights.layers):
        for rows_by_module, weight, bias in (
            ({"input_layernorm": hidden}, layer.attention_norm, None),
            (qkv, layer.qkv, layer.qkv_bias),
            ({"self_attn.q_norm": description.head_dim}, layer.q_norm, None),
            ({"self_attn.k_norm": description.head_dim}, layer.k_norm, None),
            ({"self_attn.o_proj": hidden}, layer.output, layer.output_bias),
            ({"post_attention_layernorm": hidden}, layer.mlp_norm, None),
            ({"mlp.gate_proj": inner, "mlp.up_proj": inner}, layer.gate_up, layer.gate_up_bias),
            ({"mlp.down_proj": hidden}, layer.down, layer.down_bias),
        ):
            for kind, fused in (("weight", weight), ("bias", bias)):
                if fused is not None:
                    names = [f"model.layers.{index}.{module}.{kind}" for module in rows_by_module]
                    yield from zip(names, fused.split(list(rows_by_module.values())), strict=True)
