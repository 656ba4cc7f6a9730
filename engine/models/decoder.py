"""One decoder for every family: a step is a fixed list of kernels over fixed buffers."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor

from prong.kernels.attention_tiles import Height
from prong.kernels.embed import embed
from prong.kernels.linear import linear
from prong.kernels.norm import rms_norm
from prong.kernels.soft_cap import soft_cap

from .layers.layer import Layer
from .layers.memory import Cache, Scratch
from .layers.rope import rope_table
from .layers.stream import ResidualStream, StepAdapters
from .network import Network


class Scorer(Protocol):
    """What sampling needs of a decoder."""

    cache: Cache

    def score(self, logits: Tensor, draw_table: Tensor) -> None:
        """Writes the float32 logits of the tokens of the last forward pass that the draws name."""


class Insert(Protocol):
    """Work on the hidden states between layers, in the steps that ask for it."""

    def before_layer(self, stream: ResidualStream, index: int) -> None:
        """The index after the last layer's stands for the final norm."""


class Decoder:
    """Runs a network on a cache and scratch memory. `segment` is attention's.

    Each table of `angles` ends in `spare_angles` rows, which a step may fill for its own tokens.
    """

    def __init__(
        self,
        network: Network,
        cache: Cache,
        scratch: Scratch,
        context: int,
        segment: int,
        spare_angles: int = 0,
    ) -> None:
        self.network, self.cache, self.scratch, self._segment = network, cache, scratch, segment
        self._model = network.builder.model
        shapes, device = self._model.head_shapes, network.embedding.device
        tables = {
            shape: rope_table(shape, context + spare_angles).to(device)
            for shape in {*shapes.values()}
        }
        self.angles = {window: tables[shape] for window, shape in shapes.items()}

    def stream(
        self, table: Tensor, tokens: int, height: Height, adapters: StepAdapters | None = None
    ) -> ResidualStream:
        return ResidualStream(
            self._model, self.cache, self.scratch, self.angles, self._segment, table, tokens,
            height, adapters,
        )  # fmt: skip

    def forward(
        self,
        table: Tensor,
        tokens: int,
        height: Height,
        layers: Iterable[Layer] | None = None,
        adapters: StepAdapters | None = None,
        inserts: Sequence[Insert] = (),
    ) -> None:
        """Leaves the hidden states in scratch memory. The table holds at most `tokens` tokens."""
        network, cache = self.network, self.cache
        stream = self.stream(table, tokens, height, adapters)
        embed(
            stream.hidden, network.embedding, table, cache.slot_table, cache.slot_tokens,
            cache.next_tokens, cache.side_table, network.embedding_gain,
        )  # fmt: skip
        for insert in inserts:
            insert.before_layer(stream, 0)
        if network.layer_embeddings:
            network.layer_embeddings.forward(stream)
        for done, layer in enumerate(layers or network.layers, 1):
            for part in layer.parts:
                part.forward(stream)
            for insert in inserts:
                insert.before_layer(stream, done)
        stream.settle()

    def score(self, logits: Tensor, draw_table: Tensor) -> None:
        model, network, buffers = self._model, self.network, self.scratch.buffers
        hidden, normed = buffers["hidden"], buffers["normed"][: len(logits)]
        offset = model.traits.norm_offset
        rms_norm(normed, hidden, network.norm, draw_table, model.norm_eps, True, offset)
        linear(logits, normed, network.head_matrix, None, draw_table, gain=model.logit_multiplier)
        if model.logit_cap:
            soft_cap(logits, draw_table, model.logit_cap)
