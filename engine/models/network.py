"""A whole model's layers and embeddings, and where their weights are in a checkpoint."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import torch

from prong.kernels.matrix import Matrix

from ..checkpoint.tensors import Checkpoint, Fill, same_contents
from .config.description import ModelDescription
from .config.quantisation import HEAD, Scheme
from .layers.layer import Layer
from .layers.layer_inputs import LayerEmbeddings
from .layers.part import Builder
from .weights.matrices import allocate_matrix, matrix_fills

_EMBEDDING = "model.embed_tokens.weight"


class Network:
    """A model's parts with their weights, which are empty until `locate`'s fills have run.

    It holds no cache or scratch, so that several decoders can take turns on one.
    """

    def __init__(
        self, model: ModelDescription, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        self.builder = root = Builder(model, dtype, device)
        body, hidden = root.under("model"), model.hidden_size
        # The residual stream's own.
        root.scratch("hidden", hidden)
        root.scratch("normed", hidden)
        root.scratch("branch", hidden * model.traits.branch_norms)
        self.embedding = root.tensor(_EMBEDDING, model.vocab_size, hidden)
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
        self.head_matrix = Matrix(self.embedding)
        if not model.tied_embeddings:
            self._untie(model.quantisation.scheme(HEAD))
        # What `locate` has added to `weight_bytes`.
        self.unplanned_bytes = 0

    def locate(self, files: Sequence[Path]) -> list[Fill]:
        """The copies that fill the weights.

        As in transformers, a checkpoint that claims tied embeddings but stores a different head
        gets that head: `head_matrix` is then a new one, which `weight_bytes` did not count.
        """
        checkpoint = Checkpoint(files)
        if self.head_matrix.values is self.embedding:
            scheme = self.builder.model.quantisation.scheme(HEAD)
            if scheme and f"{HEAD}.weight_scale" in checkpoint:
                self.unplanned_bytes = self._untie(scheme)
            elif head := checkpoint.get(f"{HEAD}.weight"):
                embedding = checkpoint.setdefault(_EMBEDDING, head)
                if embedding is not head and not same_contents(embedding, head):
                    self.unplanned_bytes = self._untie(None)
        return [fill for source in self.builder.sources for fill in source(checkpoint)]

    def _untie(self, scheme: Scheme | None) -> int:
        """Gives the head weights of its own, and returns their bytes."""
        root, (vocab, hidden) = self.builder, self.embedding.shape
        self.head_matrix = allocate_matrix(scheme, {HEAD: vocab}, hidden, root.dtype, root.device)
        root.tensors.extend(self.head_matrix.tensors)
        root.sources.append(partial(matrix_fills, scheme, {HEAD: vocab}, self.head_matrix))
        return sum(tensor.nbytes for tensor in self.head_matrix.tensors)


@lru_cache(1)
def needs_of(model: ModelDescription, dtype: torch.dtype) -> Builder:
    """All that the model's parts ask for, found by building them with no memory."""
    return Network(model, dtype, "meta").builder


def weight_bytes(model: ModelDescription, dtype: torch.dtype) -> int:
    return needs_of(model, dtype).nbytes
