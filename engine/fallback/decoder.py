"""A transformers model in the decoder's place: a step's tokens are one packed sequence."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from prong.kernels.attention import attend
from prong.kernels.attention_tiles import Height
from prong.kernels.embed import embed
from prong.kernels.rotary import rotate_and_cache
from prong.kernels.tables import DRAW, HEADER_WORDS, TOKEN, extra_at, words

from ..execution.buffers import Buffers
from ..execution.capacity import Capacity
from .interface import UNMASKED, handled_by, head_logits, use_attention
from .probe import AttentionCall, AttentionLayout


def _column(table: Tensor, layout: np.dtype, name: str, count: int) -> Tensor:
    """One field of a table's first records, read on its device."""
    first = HEADER_WORDS + (layout.names or ()).index(name)
    return table[first : extra_at(layout, count) : words(layout)].long()


class PackedDecoder:
    """Runs a transformers model's body and head, and takes over its attention."""

    def __init__(
        self, model: nn.Module, layout: AttentionLayout, buffers: Buffers, capacity: Capacity
    ) -> None:
        use_attention(model, UNMASKED)
        self.cache = buffers.cache
        self._model, self._body = model, model.get_submodule(layout.body)
        self._layers, self._segment = layout.layers, capacity.segment
        self._table, self._partials = buffers.table, buffers.scratch.partials
        self._hidden, self._qkv = (buffers.scratch.buffers[name] for name in ("hidden", "qkv"))
        hidden, half = self._hidden, self._qkv.shape[2] // 2
        # The model embeds and rotates by itself, so the kernels that would are given no-ops.
        self._no_embedding = hidden.new_zeros(layout.vocab_size, hidden.shape[1])
        self._no_angles = torch.zeros(capacity.context, 2 * half, device=hidden.device)
        self._no_angles[:, :half] = 1
        self._coming: Iterator[tuple[int, AttentionCall]] = iter(())
        self._ids = torch.empty(0)
        self._output: Any = None
        self._height: Height = "usual"

    @torch.no_grad()
    def forward(self, tokens: int, height: Height) -> None:
        """Runs the body on the table's tokens, of which there are exactly `tokens`."""
        cache, table, self._height = self.cache, self._table, height
        embed(
            self._hidden[:tokens], self._no_embedding, table,
            cache.slot_table, cache.slot_tokens, cache.next_tokens,
        )  # fmt: skip
        # The table lacks the ids that the step before drew; the cache now has them all.
        self._ids = cache.slot_tokens[_column(table, TOKEN, "slot", tokens)].long()[None]
        positions = _column(table, TOKEN, "position", tokens)[None]
        self._coming, self._output = enumerate(self._layers), None
        with handled_by(self):
            self._output = self._body(
                input_ids=self._ids, position_ids=positions, use_cache=False, return_dict=True
            )

    def attention(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None = None,
        scaling: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """One layer's attention, from [1, heads, tokens, width] to [1, tokens, heads, width]."""
        index, layer = next(self._coming)
        cache, table, tokens = self.cache, self._table, query.shape[2]
        qkv = self._qkv[:tokens]
        head_dim = qkv.shape[2]
        # The kernel divides the scores by the root of the cache's width.
        factor = math.sqrt(head_dim) * (query.shape[3] ** -0.5 if scaling is None else scaling)
        parts = qkv.split([layer.heads, layer.kv_heads, layer.kv_heads], 1)
        for part, source in zip(parts, (query * factor, key, value), strict=True):
            part.copy_(pad(source[0].transpose(0, 1), (0, head_dim - source.shape[3])))
        keys, values = cache.keys_and_values[index]
        scales = None if cache.scales is None else cache.scales[index]
        rotate_and_cache(qkv, keys, values, self._no_angles, None, None, table, 0.0, scales)
        # Not scratch memory: a model may keep one call's result through the next.
        attended = qkv.new_empty(tokens, layer.heads, head_dim)
        attend(
            attended, qkv, keys, values, cache.slot_table, table, self._partials,
            layer.window, self._segment, scales, sinks=s_aux, height=self._height,
        )  # fmt: skip
        return attended[None, ..., : value.shape[3]].to(query.dtype).contiguous()

    @torch.no_grad()
    def score(self, logits: Tensor, draw_table: Tensor) -> None:
        """Writes the draws' logits. Rows past the table's count score any token, unread."""
        drawn = _column(draw_table, DRAW, "hidden", len(logits)).clamp(0, self._ids.shape[1] - 1)
        hidden = self._output.last_hidden_state[:, drawn]
        output = type(self._output)(last_hidden_state=hidden)
        logits.copy_(head_logits(self._model, self._body, output, self._ids[:, drawn]))
