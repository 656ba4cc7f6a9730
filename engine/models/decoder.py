"""One decoder for every family: a step is a fixed list of kernels over fixed buffers."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from prong.kernels.attention_tiles import Height
from prong.kernels.embed import embed
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix
from prong.kernels.norm import rms_norm
from prong.kernels.soft_cap import soft_cap

from .layers.layer import Layer
from .layers.memory import Cache, Scratch
from .layers.rope import rope_table
from .layers.stream import ResidualStream
from .network import Network


class Scorer(Protocol):
    """What sampling needs of a decoder."""

    cache: Cache

    def score(self, logits: Tensor, draw_table: Tensor) -> None:
        """Writes the float32 logits of the tokens of the last forward pass that the draws name."""


class Decoder:
    """Runs a network on a cache and scratch memory. `segment` is attention's."""

    def __init__(
        self, network: Network, cache: Cache, scratch: Scratch, context: int, segment: int
    ) -> None:
        self.network, self.cache, self.scratch, self._segment = network, cache, scratch, segment
        self._model = network.builder.model
        shapes, device = self._model.head_shapes, network.embedding.device
        tables = {shape: rope_table(shape, context).to(device) for shape in {*shapes.values()}}
        self._angles = {window: tables[shape] for window, shape in shapes.items()}

    def forward(
        self, table: Tensor, tokens: int, height: Height, layers: Iterable[Layer] | None = None
    ) -> None:
        """Leaves the hidden states in scratch memory. The table holds at most `tokens` tokens."""
        network, cache = self.network, self.cache
        stream = ResidualStream(
            self._model, cache, self.scratch, self._angles, self._segment, table, tokens, height
        )
        embed(
            stream.hidden, network.embedding, table, cache.slot_table, cache.slot_tokens,
            cache.next_tokens, cache.side_table, network.embedding_gain,
        )  # fmt: skip
        if network.layer_embeddings:
            network.layer_embeddings.forward(stream)
        for layer in layers or network.layers:
            for part in layer.parts:
                part.forward(stream)
        stream.settle()

    def score(self, logits: Tensor, draw_table: Tensor) -> None:
        model, network, buffers = self._model, self.network, self.scratch.buffers
        hidden, normed = buffers["hidden"], buffers["normed"][: len(logits)]
        offset = model.traits.norm_offset
        rms_norm(normed, hidden, network.norm, draw_table, model.norm_eps, True, offset)
        linear(logits, normed, Matrix(network.head), None, draw_table, gain=model.logit_multiplier)
        if model.logit_cap:
            soft_cap(logits, draw_table, model.logit_cap)
