"""A layer's attention."""

from torch import Tensor

from prong.kernels.attention import attend
from prong.kernels.gates import gate_attended
from prong.kernels.rotary import Rotation, rotate_and_cache

from .part import Builder
from .stream import ResidualStream


class Attention:
    """Causal self-attention on the paged cache, over every position or a sliding window."""

    def __init__(self, layer: Builder, index: int, in_features: int = 0) -> None:
        model, traits, own = layer.model, layer.model.traits, layer.under("self_attn")
        self.window, shared = model.windows[index], model.shares_cache(index)
        shape, hidden, heads = model.head_shape(self.window), model.hidden_size, model.heads
        size, rope = shape.head_dim, shape.rope
        # A layer that shares a cache projects no keys or values.
        kv = [shape.kv_heads * size] * (0 if shared else 1 if shape.keys_are_values else 2)
        rows = [heads * size * (1 + traits.output_gate), *kv]
        rows = rows if len(traits.qkv_names) > 1 else [sum(rows)]

        self.norm = layer.norm("input_layernorm")
        modules = dict(zip(traits.qkv_names, rows, strict=False))
        self.qkv = own.projection(
            modules, in_features or hidden, traits.qkv_bias or model.attention_bias
        )
        self.q_norm = own.norm("q_norm", size) if traits.qk_norm else None
        self.k_norm = own.norm("k_norm", size) if traits.qk_norm and not shared else None
        self.sinks = own.tensor("sinks", heads) if traits.attention_sinks else None
        self.output = own.projection({"o_proj": hidden}, heads * size, model.attention_bias)
        self.output_norm = layer.branch_norm("post_attention_layernorm")

        self._place = layer.cache_place("window" if self.window else "full", shared)
        self._qkv = self._projected = layer.scratch("qkv", heads + 2 * shape.kv_heads, size)
        if sum(rows) // size != self._qkv.shape[0]:
            self._projected = layer.scratch("projected", sum(rows) // size, size)
        self._attended = layer.scratch("attended", heads, size)
        spread, stride = rope.kind == "proportional", rope.original_context or 1
        self._rotation = Rotation(spread, traits.value_norm, rope.query_growth, stride)

    def forward(self, stream: ResidualStream) -> None:
        self.cache_keys(stream)
        self.attend(stream)

    def cache_keys(self, stream: ResidualStream, x: Tensor | None = None) -> None:
        """Projects x, by default the normalised hidden states, and caches keys and values."""
        model, slides, projected = stream.model, self.window > 0, stream[self._projected]
        keys, values, scales, _ = stream.cache.layer(slides, self._place)
        if x is None:
            stream.project_normed(projected.flatten(1), self.norm, self.qkv)
        else:
            stream.project(projected.flatten(1), x, self.qkv)
        rotate_and_cache(
            stream[self._qkv], keys, values, stream.angles[self.window], self.q_norm, self.k_norm,
            stream.table, model.norm_eps, scales, projected, model.traits.norm_offset,
            slides and stream.cache.side_table is not None, self._rotation,
        )  # fmt: skip

    def attend(self, stream: ResidualStream) -> None:
        """Follows `cache_keys`, and adds to the hidden states."""
        model, table, slides = stream.model, stream.table, self.window > 0
        keys, values, scales, slot_table = stream.cache.layer(slides, self._place)
        attended = stream[self._attended]
        attend(
            attended, stream[self._qkv], keys, values, slot_table, table, stream.scratch.partials,
            self.window, stream.segment, scales, self.sinks, model.score_scale, slides,
            model.score_cap, stream.height,
        )  # fmt: skip
        if model.traits.output_gate:
            gate_attended(attended, stream[self._projected][:, 1 : 2 * model.heads : 2], table)
        stream.add(attended.flatten(1), self.output, self.output_norm)
