"""One decoder for every family: a step is a fixed list of kernels over fixed buffers."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from prong.engine.models.description import ModelDescription
from prong.engine.models.mixture import Mixture
from prong.engine.models.recurrence import Recurrence
from prong.engine.models.weights import LayerWeights, Weights
from prong.kernels.attention import Partials, attend
from prong.kernels.embed import embed
from prong.kernels.gates import gate_attended, gate_by_input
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
    # As wide as any layer needs: its MLP's activations, and its heads together with their gates.
    gated: Tensor
    projected: Tensor
    partials: Partials
    staging: Staging | None
    mixture: Mixture | None
    recurrence: Recurrence | None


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


def _shaped(buffer: Tensor, tokens: int, width: int) -> Tensor:
    return buffer.view(-1)[: tokens * width].view(tokens, width)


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
    angles: Tensor
    cache: Cache
    activations: Activations
    segment: int

    def forward(self, table: Tensor, tokens: int) -> None:
        """Leaves hidden states in the activations. The table holds at most `tokens` tokens."""
        cache, scratch = self.cache, self.activations
        hidden, normed = scratch.hidden[:tokens], scratch.normed[:tokens]
        embed(
            hidden, self.weights.embedding, table,
            cache.slot_table, cache.slot_tokens, cache.next_tokens, cache.side_table,
        )  # fmt: skip
        # Each kind of layer has its own part of the cache.
        places: Counter[int | None] = Counter()
        for layer, window in zip(self.weights.layers, self.description.windows, strict=True):
            kind = None if layer.recurrent else window
            places[kind] += 1
            self._norm(normed, hidden, layer.attention_norm, table)
            if layer.recurrent:
                heads = self._recur(layer, places[kind] - 1, normed, table)
            else:
                heads = self._attend(layer, places[kind] - 1, window, normed, table)
            self._project(
                hidden, heads.flatten(1), layer.output, layer.output_bias, table, residual=True
            )
            self._norm(normed, hidden, layer.mlp_norm, table)
            self._feed_forward(layer, hidden, normed, table)

    def _norm(
        self, out: Tensor, hidden: Tensor, scale: Tensor, table: Tensor, drawn: bool = False
    ) -> None:
        model = self.description
        rms_norm(out, hidden, scale, table, model.norm_eps, drawn, model.norm_offset)

    @property
    def _project(self) -> Callable[..., None]:
        return partial(linear, staging=self.activations.staging)

    def _attend(
        self, layer: LayerWeights, place: int, window: int, normed: Tensor, table: Tensor
    ) -> Tensor:
        model, cache, scratch = self.description, self.cache, self.activations
        qkv, attended = scratch.qkv[: len(normed)], scratch.attended[: len(normed)]
        keys, values, scales, slot_table = cache.layer(window > 0, place)
        with_gates = None
        if model.output_gate:
            with_gates = _shaped(scratch.projected, len(normed), layer.qkv.height)
            with_gates = with_gates.unflatten(1, (-1, model.head_dim))
        projected = qkv if with_gates is None else with_gates
        self._project(projected.flatten(1), normed, layer.qkv, layer.qkv_bias, table)
        rotate_and_cache(
            qkv, keys, values, self.angles, layer.q_norm, layer.k_norm, table, model.norm_eps,
            scales, with_gates, model.norm_offset, side=window > 0,
        )  # fmt: skip
        attend(
            attended, qkv, keys, values, slot_table, table, scratch.partials,
            window, self.segment, scales, layer.sinks, window_items=window > 0,
        )  # fmt: skip
        if with_gates is not None:
            gate_attended(attended, with_gates[:, 1 : 2 * model.heads : 2], table)
        return attended

    def _recur(self, layer: LayerWeights, place: int, normed: Tensor, table: Tensor) -> Tensor:
        cache, scratch = self.cache, self.activations
        assert layer.recurrent and scratch.recurrence and cache.recurrent
        assert cache.side_table is not None
        heads = _shaped(scratch.projected, len(normed), layer.qkv.height)
        self._project(heads, normed, layer.qkv, None, table)
        histories, states = (part[place] for part in cache.recurrent)
        return scratch.recurrence.mix(
            heads, normed, layer.recurrent, histories, states, cache.side_table, table,
            self.description.norm_eps,
        )  # fmt: skip

    def _feed_forward(
        self, layer: LayerWeights, hidden: Tensor, normed: Tensor, table: Tensor
    ) -> None:
        scratch, experts = self.activations, self.description.experts
        if layer.gate_up and layer.down:
            gated = _shaped(scratch.gated, len(normed), layer.gate_up.height // 2)
            self._project(gated, normed, layer.gate_up, layer.gate_up_bias, table, gated=True)
            if layer.shared_gate is not None:
                gate_by_input(gated, normed, layer.shared_gate, table)
            self._project(hidden, gated, layer.down, layer.down_bias, table, residual=True)
        if layer.experts:
            assert scratch.mixture and experts
            scratch.mixture.add(hidden, normed, experts, layer.experts, table, scratch.staging)

    def with_distinct_layers(self) -> "Decoder":
        """For an empty table: launches the same kernel variants, with fewer layers."""
        pairs = zip(self.weights.layers, self.description.windows, strict=True)
        distinct = {(_variants(layer), window): layer for layer, window in pairs}
        return replace(
            self,
            description=replace(self.description, windows=tuple(window for _, window in distinct)),
            weights=replace(self.weights, layers=list(distinct.values())),
        )

    def score(self, logits: Tensor, draw_table: Tensor) -> None:
        """The float32 logits of the tokens of the last forward pass that the draws name."""
        normed = self.activations.normed[: len(logits)]
        self._norm(normed, self.activations.hidden, self.weights.norm, draw_table, drawn=True)
        linear(logits, normed, Matrix(self.weights.head), None, draw_table)
