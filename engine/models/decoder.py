"""One decoder for every family: a step is a fixed list of kernels over fixed buffers."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from prong.engine.models.description import ModelDescription
from prong.engine.models.mixture import Mixture
from prong.engine.models.weights import LayerWeights, Weights
from prong.kernels.attention import Partials, attend
from prong.kernels.embed import embed
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix
from prong.kernels.norm import rms_norm
from prong.kernels.operands import Staging
from prong.kernels.rotary import rotate_and_cache


@dataclass(frozen=True)
class Activations:
    """Scratch memory, with a row for each token of the largest step."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor  # [tokens, heads + 2 * kv_heads, head_dim]
    attended: Tensor  # [tokens, heads, head_dim]
    gated: Tensor
    partials: Partials
    staging: Staging | None
    mixture: Mixture | None


@dataclass(frozen=True)
class Cache:
    """All that lasts from one step to the next."""

    keys_and_values: Tensor  # [layers, 2, slots, kv_heads, head_dim]
    slot_tokens: Tensor  # [slots]: the token id in each
    slot_table: Tensor  # [rows, positions]: the slot of each
    next_tokens: Tensor  # [rows]: the token last drawn
    scales: Tensor | None = None  # [layers, 2, slots, kv_heads], for keys and values in FP8


def _variants(layer: LayerWeights) -> Hashable:
    """Equal for layers that launch the same compiled kernels."""
    stacks = [layer.experts.gate_up, layer.experts.down] if layer.experts else []
    matrices = [*layer.matrices.values(), *stacks]
    return tuple(
        (each.values.shape, each.kind, each.group, each.order is None) for each in matrices
    )


@dataclass(frozen=True)
class Decoder:
    description: ModelDescription
    weights: Weights
    angles: Tensor
    cache: Cache
    activations: Activations
    segment: int

    def forward(self, table: Tensor, tokens: int) -> None:
        """Leaves hidden states in the activations. The table holds at most `tokens` tokens."""
        cache, scratch, epsilon = self.cache, self.activations, self.description.norm_eps
        hidden, normed, qkv, attended, gated = (
            buffer[:tokens]
            for buffer in (
                scratch.hidden,
                scratch.normed,
                scratch.qkv,
                scratch.attended,
                scratch.gated,
            )
        )
        flat_qkv, flat_attended = qkv.flatten(1), attended.flatten(1)
        embed(
            hidden, self.weights.embedding, table,
            cache.slot_table, cache.slot_tokens, cache.next_tokens,
        )  # fmt: skip
        experts = self.description.experts
        project = partial(linear, table=table, staging=scratch.staging)
        for index, layer in enumerate(self.weights.layers):
            keys, values = cache.keys_and_values[index]
            scales = None if cache.scales is None else cache.scales[index]
            rms_norm(normed, hidden, layer.attention_norm, table, epsilon)
            project(flat_qkv, normed, layer.qkv, layer.qkv_bias)
            rotate_and_cache(
                qkv, keys, values, self.angles, layer.q_norm, layer.k_norm, table, epsilon, scales
            )
            attend(
                attended, qkv, keys, values, cache.slot_table, table, scratch.partials,
                self.description.windows[index], self.segment, scales, layer.sinks,
            )  # fmt: skip
            project(hidden, flat_attended, layer.output, layer.output_bias, residual=True)
            rms_norm(normed, hidden, layer.mlp_norm, table, epsilon)
            if layer.gate_up and layer.down:
                project(gated, normed, layer.gate_up, layer.gate_up_bias, gated=True)
                project(hidden, gated, layer.down, layer.down_bias, residual=True)
            if layer.experts:
                assert scratch.mixture and experts
                scratch.mixture.add(hidden, normed, experts, layer.experts, table, scratch.staging)

    def with_distinct_layers(self) -> "Decoder":
        """For an empty table: launches the same kernel variants, with fewer layers."""
        distinct = {_variants(layer): layer for layer in self.weights.layers}
        return replace(self, weights=replace(self.weights, layers=list(distinct.values())))

    def score(self, logits: Tensor, draw_table: Tensor) -> None:
        """The float32 logits of the tokens of the last forward pass that the draws name."""
        normed, epsilon = self.activations.normed[: len(logits)], self.description.norm_eps
        rms_norm(
            normed, self.activations.hidden, self.weights.norm, draw_table, epsilon, drawn=True
        )
        linear(logits, normed, Matrix(self.weights.head), None, draw_table)
