"""One decoder for every family: a step is a fixed list of kernels over fixed buffers."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from prong.engine.models.config.description import ModelDescription
from prong.engine.models.layers.feed_forward import add_layer_input, feed_forward
from prong.engine.models.layers.stream import Activations, ResidualStream, shaped
from prong.engine.models.weights.model import LayerWeights, Weights
from prong.kernels.attention import attend
from prong.kernels.embed import embed
from prong.kernels.gates import gate_attended
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix
from prong.kernels.rotary import Rotation, rotate_and_cache
from prong.kernels.soft_cap import soft_cap


class RecurrentStates(NamedTuple):
    histories: Tensor  # [recurrent layers, states, taps - 1, channels]
    matrices: Tensor  # float32 [recurrent layers, states, value_heads, head_dim, head_dim]


@dataclass(frozen=True)
class Cache:
    """All that lasts from one step to the next."""

    keys_and_values: Tensor  # [full-attention layers, 2, slots, kv_heads, head_dim]
    window_keys_and_values: Tensor  # the same for sliding-window layers, with their own slots
    slot_tokens: Tensor  # [slots]: the token id in each
    slot_table: Tensor  # [rows, positions]: the slot of each
    next_tokens: Tensor  # [rows]: the token last drawn
    scales: Tensor | None = None  # [layers, 2, slots, kv_heads], for keys and values in FP8
    window_scales: Tensor | None = None
    side_table: Tensor | None = None  # [rows, positions]: the slot of each in the side cache
    recurrent: RecurrentStates | None = None

    def layer(self, slides: bool, place: int) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """Its keys, values, scales and slot table."""
        keys, values = (self.window_keys_and_values if slides else self.keys_and_values)[place]
        scales = self.window_scales if slides else self.scales
        slots = self.side_table if slides and self.side_table is not None else self.slot_table
        return keys, values, None if scales is None else scales[place], slots


def _variants(layer: LayerWeights) -> Hashable:
    """Equal for layers that launch the same compiled kernels."""
    stacks = [layer.experts.gate_up, layer.experts.down] if layer.experts else []
    matrices = [*layer.matrices.values(), *stacks]
    return layer.recurrent is None, *(
        (each.values.shape, each.kind, each.group, each.order is None) for each in matrices
    )


@dataclass(frozen=True)
class Decoder:
    description: ModelDescription
    weights: Weights
    # By window.
    angles: Mapping[int, Tensor]
    cache: Cache
    activations: Activations
    segment: int

    def forward(self, table: Tensor, tokens: int) -> None:
        """Leaves hidden states in the activations. The table holds at most `tokens` tokens."""
        model, weights, cache = self.description, self.weights, self.cache
        stream = ResidualStream(model, self.activations, table, tokens)
        embed(
            stream.hidden, weights.embedding, table, cache.slot_table, cache.slot_tokens,
            cache.next_tokens, cache.side_table, weights.embedding_gain,
        )  # fmt: skip
        if inputs := weights.layer_inputs:
            projected = self.activations.layer_inputs[:tokens]
            stream.project(projected, stream.hidden, inputs.projection, None)
        # Each kind of layer has its own part of the cache.
        used: Counter[int | None] = Counter()
        for index, (layer, window) in enumerate(zip(weights.layers, model.windows, strict=True)):
            kind = None if layer.recurrent else window
            used[kind] += not model.shares_cache(index)
            stream.norm(stream.normed, stream.hidden, layer.attention_norm)
            if layer.recurrent:
                heads = self._recur(stream, layer, used[kind] - 1)
            else:
                heads = self._attend(stream, layer, used[kind] - 1, window)
            stream.add(heads.flatten(1), layer.output, layer.output_bias, layer.output_norm)
            feed_forward(stream, layer)
            if inputs:
                add_layer_input(stream, layer, index, inputs, cache.slot_tokens)

    def _attend(
        self, stream: ResidualStream, layer: LayerWeights, place: int, window: int
    ) -> Tensor:
        model, scratch, tokens = self.description, self.activations, stream.tokens
        shape, slides = model.head_shape(window), window > 0
        size, rope = shape.head_dim, shape.rope
        qkv = projected = shaped(scratch.qkv, tokens, model.heads + 2 * shape.kv_heads, size)
        if layer.qkv.out_features != qkv.shape[1] * size:
            projected = shaped(scratch.projected, tokens, layer.qkv.out_features // size, size)
        attended = shaped(scratch.attended, tokens, model.heads, size)
        keys, values, scales, slot_table = self.cache.layer(slides, place)
        spread, stride = rope.kind == "proportional", rope.original_context or 1
        stream.project(projected.flatten(1), stream.normed, layer.qkv, layer.qkv_bias)
        rotate_and_cache(
            qkv, keys, values, self.angles[window], layer.q_norm, layer.k_norm, stream.table,
            model.norm_eps, scales, projected, model.norm_offset, slides,
            Rotation(spread, model.value_norm, rope.query_growth, stride),
        )  # fmt: skip
        attend(
            attended, qkv, keys, values, slot_table, stream.table, scratch.partials, window,
            self.segment, scales, layer.sinks, model.score_scale, window_items=slides,
        )  # fmt: skip
        if model.output_gate:
            gate_attended(attended, projected[:, 1 : 2 * model.heads : 2], stream.table)
        return attended

    def _recur(self, stream: ResidualStream, layer: LayerWeights, place: int) -> Tensor:
        cache, scratch = self.cache, self.activations
        assert layer.recurrent and scratch.recurrence and cache.recurrent
        assert cache.side_table is not None
        heads = shaped(scratch.projected, stream.tokens, layer.qkv.out_features)
        stream.project(heads, stream.normed, layer.qkv, None)
        histories, states = (part[place] for part in cache.recurrent)
        return scratch.recurrence.mix(
            heads, stream.normed, layer.recurrent, histories, states, cache.side_table,
            stream.table, self.description.norm_eps,
        )  # fmt: skip

    def with_distinct_layers(self) -> "Decoder":
        """For an empty table: launches the same kernel variants, with fewer layers."""
        pairs = zip(self.weights.layers, self.description.windows, strict=True)
        distinct = {(_variants(layer), window): layer for layer, window in pairs}
        windows, layers = tuple(window for _, window in distinct), list(distinct.values())
        # All count as sharing a cache, so that none needs a place of its own.
        shared = self.description.layers
        description = replace(self.description, windows=windows, shared_cache_layers=shared)
        return replace(self, description=description, weights=replace(self.weights, layers=layers))

    def score(self, logits: Tensor, draw_table: Tensor) -> None:
        """The float32 logits of the tokens of the last forward pass that the draws name."""
        stream = ResidualStream(self.description, self.activations, draw_table, len(logits))
        stream.norm(stream.normed, self.activations.hidden, self.weights.norm, drawn=True)
        linear(logits, stream.normed, Matrix(self.weights.head), None, draw_table)
        if self.description.logit_cap:
            soft_cap(logits, draw_table, self.description.logit_cap)
