"""Drafting heads: one layer that predicts from the model's hidden states.

A head's token has a feature, for one position, and the embedding of the next position's token. It
predicts the token after that, and what it leaves is the next token's feature.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prong.kernels.head_inputs import HeadNorms, join, tap
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix

from ..checkpoint.tensors import Checkpoint, Fill, StoredTensor, same_contents
from ..errors import StartupError
from ..models.config.description import ModelDescription
from ..models.layers.attention import Attention
from ..models.layers.layer import Layer
from ..models.layers.mlp import Mlp
from ..models.layers.part import Builder
from ..models.layers.stream import ResidualStream
from ..models.network import Network
from ..models.weights.matrices import unquantised_fills
from .eagle_config import EagleConfig

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_INTEGERS = {"I64": "<i8", "I32": "<i4"}


class Head(ABC):
    """A head's weights, which are empty until `locate`'s fills have run, and its launches."""

    # The scratch memory that `cache_keys` uses, and so needs for a whole step's tokens.
    step_claims: tuple[str, ...]
    carries_normed: bool
    embedding: Tensor
    norms: HeadNorms
    norm: Tensor
    # Its own id for each of the model's, or -1. None if they are the same.
    own_ids: Tensor | None = None

    def __init__(self, layer: ModelDescription, model: Network) -> None:
        self.model = model
        self.builder = root = Builder(layer, model.builder.dtype, model.builder.device)
        for name in ("hidden", "normed"):
            root.scratch(name, layer.hidden_size)
        root.scratch("branch", 0)
        self.features = root.scratch("features", layer.hidden_size)
        self._joined = root.scratch("joined", 2 * layer.hidden_size)

    @property
    def head_matrix(self) -> Matrix:
        return self.model.head_matrix

    def locate(self, checkpoint: Checkpoint, model_files: Sequence[Path]) -> list[Fill]:
        return [fill for source in self.builder.sources for fill in source(checkpoint)]

    @abstractmethod
    def read(self, own: ResidualStream, model: ResidualStream, index: int) -> None:
        """Keeps what it needs of the hidden states that enter the model's layer of that index."""

    def make_features(self, stream: ResidualStream) -> None:
        """From what `read` has kept."""

    @abstractmethod
    def cache_keys(
        self, stream: ResidualStream, features: Tensor, following: Tensor | None
    ) -> None:
        """All that later tokens need of these. `following` is `join`'s."""

    @abstractmethod
    def predict(self, stream: ResidualStream, features: Tensor) -> None:
        """Follows `cache_keys`, and leaves the hidden states from which logits are made."""

    def _join(self, stream: ResidualStream, features: Tensor, following: Tensor | None) -> Tensor:
        joined, next_tokens = stream[self._joined], stream.cache.next_tokens
        join(joined, features, self.embedding, self.norms, following, next_tokens, stream.table)
        return joined


class MtpHead(Head):
    """Qwen's multi-token prediction: a layer like the model's, with its embedding and head."""

    step_claims = ("features", "joined", "hidden", "normed", "projected", "qkv")
    carries_normed = True

    def __init__(self, layer: ModelDescription, model: Network) -> None:
        super().__init__(layer, model)
        own, hidden = self.builder.under("mtp"), layer.hidden_size
        scales = own.norm("pre_fc_norm_embedding"), own.norm("pre_fc_norm_hidden")
        self.norms = HeadNorms(*scales, layer.norm_eps, layer.traits.norm_offset)
        # Quantisers leave it out, and do not always say so.
        self._fc = own.empty(hidden, 2 * hidden)
        own.sources.append(partial(unquantised_fills, layer.quantisation, "mtp.fc", self._fc))
        attention, self._feed_forward = Layer(own.under("layers.0"), 0, None).parts
        assert isinstance(attention, Attention)
        self._attention, self.norm, self.embedding = attention, own.norm("norm"), model.embedding

    def read(self, own: ResidualStream, model: ResidualStream, index: int) -> None:
        if index == len(self.model.layers):
            model.norm(self.model.norm, out=own[self.features])

    def cache_keys(
        self, stream: ResidualStream, features: Tensor, following: Tensor | None
    ) -> None:
        joined = self._join(stream, features, following)
        linear(stream.hidden, joined, Matrix(self._fc), None, stream.table)
        self._attention.cache_keys(stream)

    def predict(self, stream: ResidualStream, features: Tensor) -> None:
        self._attention.attend(stream)
        self._feed_forward.forward(stream)


class EagleHead(Head):
    """EAGLE-3: its features fuse several layers' states, and its vocabulary may be smaller."""

    step_claims = ("features", "joined", "qkv", "taps")

    def __init__(self, layer: ModelDescription, model: Network, config: EagleConfig) -> None:
        super().__init__(layer, model)
        root, own = self.builder, self.builder.under("layers.0")
        hidden, width, taps = layer.hidden_size, model.embedding.shape[1], len(config.taps)
        self._config, self.carries_normed = config, config.norm_output
        self._taps = root.scratch("taps", taps, width)
        self._tap_norms = [
            root.norm(f"fc_norm.{index}", width) if config.fc_norm else None
            for index in range(taps)
        ]
        self._taps_norm = root.norm("input_norm", taps * width) if config.norm_before_fc else None
        self._fc = root.projection({"fc": hidden}, taps * width)
        self._attention = Attention(own, 0, 2 * hidden)
        self._mlp = Mlp(own, layer.traits.mlp_names, layer.intermediate_size, None)
        self.norms = HeadNorms(self._attention.norm, own.norm("hidden_norm"), layer.norm_eps, 0.0)
        self.norm, self._head = root.norm("norm"), None
        self.embedding = model.embedding if hidden == width else self._own_embedding()
        if config.draft_vocab_size != layer.vocab_size:
            self._head = root.tensor(_HEAD, config.draft_vocab_size, hidden)
            self.own_ids = root.empty(layer.vocab_size, of=torch.int32)

    @property
    def head_matrix(self) -> Matrix:
        return self.model.head_matrix if self._head is None else Matrix(self._head)

    def _own_embedding(self) -> Tensor:
        layer = self.builder.model
        return self.builder.tensor(_EMBEDDING, layer.vocab_size, layer.hidden_size)

    def locate(self, checkpoint: Checkpoint, model_files: Sequence[Path]) -> list[Fill]:
        """Most heads store a copy of the model's embedding, which is then left on the disk."""
        layer = self.builder.model
        for name in list(checkpoint):
            usual = name.removeprefix("model.").replace("midlayer.", "layers.0.")
            checkpoint[usual] = checkpoint[name]
        if self.embedding is self.model.embedding and (own := checkpoint.get(_EMBEDDING)):
            models = Checkpoint(model_files).get(f"model.{_EMBEDDING}")
            if not (models and same_contents(_some_rows(own), _some_rows(models))):
                self.embedding = self._own_embedding()
        if self._head is None and (
            _HEAD in checkpoint or self.embedding.shape != self.model.embedding.shape
        ):
            self._head = self.builder.tensor(_HEAD, layer.vocab_size, layer.hidden_size)
        if self.own_ids is not None:
            self.own_ids.copy_(self._read_ids(checkpoint.find("d2t")))
        return super().locate(checkpoint, model_files)

    def _read_ids(self, stored: StoredTensor) -> Tensor:
        """`d2t` holds what to add to each of the head's ids, to get the model's."""
        count, ids = self._config.draft_vocab_size, np.full(self.builder.model.vocab_size, -1, "i4")
        if stored.dtype in _INTEGERS and stored.shape == (count,):
            own = np.arange(count)
            models = own + np.fromfile(
                stored.path, _INTEGERS[stored.dtype], count, "", stored.start
            )
            if models.min() >= 0 and models.max() < len(ids):
                ids[models] = own
                return torch.from_numpy(ids)
        raise StartupError(f"d2t in {stored.path} should lead from {count} ids to the model's")

    def read(self, own: ResidualStream, model: ResidualStream, index: int) -> None:
        for place, (layer, scale) in enumerate(
            zip(self._config.taps, self._tap_norms, strict=True)
        ):
            if layer == index:
                tap(own[self._taps][:, place], model.hidden, scale, model.table, self.norms.epsilon)

    def make_features(self, stream: ResidualStream) -> None:
        taps = stream[self._taps].flatten(1)
        if self._taps_norm is not None:
            stream.norm(self._taps_norm, taps, taps)
        stream.project(stream[self.features], taps, self._fc)

    def cache_keys(
        self, stream: ResidualStream, features: Tensor, following: Tensor | None
    ) -> None:
        self._attention.cache_keys(stream, self._join(stream, features, following))

    def predict(self, stream: ResidualStream, features: Tensor) -> None:
        scale = self.norms.feature_scale if self._config.norm_before_residual else None
        tap(stream.hidden, features, scale, stream.table, self.norms.epsilon)
        self._attention.attend(stream)
        self._mlp.forward(stream)


def _some_rows(embedding: StoredTensor) -> StoredTensor:
    return embedding.rows(slice(0, min(embedding.shape[0], 1024)))
