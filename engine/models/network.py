"""A whole model's layers and embeddings, and where their weights are in a checkpoint."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch

from prong.kernels.matrix import Matrix

from ..checkpoint.tensors import Checkpoint, Fill, same_contents
from .config.description import ModelDescription
from .layers.layer import Layer
from .layers.layer_inputs import LayerEmbeddings
from .layers.part import Builder

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Network:
    """A model's parts with their weights, which are empty until `locate`'s fills have run.

    It holds no cache or scratch, so that several decoders can take turns on one.
    """

    def __init__(
        self, model: ModelDescription, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        self.builder = root = Builder(model, dtype, device)
        body, hidden = root.under("model"), model.hidden_size
        shape = (model.vocab_size, hidden)
        # The residual stream's own.
        root.scratch("hidden", hidden)
        root.scratch("normed", hidden)
        root.scratch("branch", hidden * model.traits.branch_norms)
        self.embedding = root.tensor(_EMBEDDING, *shape)
        self.embedding_gain = model.embedding_multiplier
        if model.traits.scaled_embedding:
            # Rounded to the weights' dtype, as in training.
            self.embedding_gain *= torch.tensor(hidden**0.5, dtype=dtype, device="cpu").item()
        self.layer_embeddings = LayerEmbeddings(body) if model.layer_input_size else None
        self.layers = [
            Layer(body.under(f"layers.{index}"), index, self.layer_embeddings)
            for index in range(model.layers)
        ]
        self.norm = body.norm("norm")
        self.head = self.embedding if model.tied_embeddings else root.tensor(_HEAD, *shape)

    @property
    def head_matrix(self) -> Matrix:
        return Matrix(self.head)

    @property
    def unplanned_bytes(self) -> int:
        """What `locate` has added to `weight_bytes`."""
        is_untied = self.builder.model.tied_embeddings and self.head is not self.embedding
        return self.head.nbytes * is_untied

    def locate(self, files: Sequence[Path]) -> list[Fill]:
        """The copies that fill the weights.

        As in transformers, a checkpoint that claims tied embeddings but stores a different head
        gets that head: `head` is then a new tensor, which `weight_bytes` did not count.
        """
        checkpoint = Checkpoint(files)
        if self.head is self.embedding and (head := checkpoint.get(_HEAD)):
            embedding = checkpoint.setdefault(_EMBEDDING, head)
            if embedding is not head and not same_contents(embedding, head):
                self.head = self.builder.tensor(_HEAD, *self.embedding.shape)
        return [fill for source in self.builder.sources for fill in source(checkpoint)]


@lru_cache(1)
def needs_of(model: ModelDescription, dtype: torch.dtype) -> Builder:
    """All that the model's parts ask for, found by building them with no memory."""
    return Network(model, dtype, "meta").builder


def weight_bytes(model: ModelDescription, dtype: torch.dtype) -> int:
    return needs_of(model, dtype).nbytes
