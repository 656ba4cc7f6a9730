"""Puts images' features in the place of their tokens' embeddings."""

import numpy as np
import torch
from torch import Tensor

from prong.kernels.place_features import place_features
from prong.kernels.tables import FEATURE, HEADER_WORDS, pack

from ..device.transfer import clear_table, upload
from ..models.config.description import ModelDescription
from ..models.decoder import Decoder
from ..models.layers.stream import ResidualStream
from ..plan import ImageSpan
from .capacity import Capacity
from .image_tokens import image_parts


def step_bytes(model: ModelDescription, dtype: torch.dtype, capacity: Capacity) -> int:
    """The device's memory for a step's features, their table, and the spare rows of angles."""
    features = model.images.levels * model.hidden_size * dtype.itemsize
    angles = 4 * sum(each.rotary_dim for each in {*model.head_shapes.values()})
    return capacity.prefill_tokens * (features + angles + FEATURE.itemsize) + 4 * HEADER_WORDS


class ImageInputs:
    """A step's image features, in fixed buffers."""

    def __init__(self, decoder: Decoder, capacity: Capacity) -> None:
        model, rows = decoder.network.builder.model, capacity.prefill_tokens
        self._hidden = hidden = decoder.scratch.buffers["hidden"]
        self._features = hidden.new_empty(rows, model.images.levels, model.hidden_size)
        self._table = hidden.new_empty(HEADER_WORDS + rows, dtype=torch.int32)
        # Under M-RoPE every layer has the same table.
        self._angles = next(iter(decoder.angles.values()))[capacity.context :]

    def load_kernels(self) -> None:
        clear_table(self._table)
        self._place(self._hidden, 0)

    def upload(self, spans: list[ImageSpan]) -> bool:
        """Returns whether any of the step's tokens has a feature."""
        parts = list(image_parts(spans))
        if not parts:
            return False
        for image, _, source, target in parts:
            _copy(image.features.rows[source], self._features[target])
            # By a copy, since the rotary kernel reads its angles before it waits for other kernels.
            if image.features.angles is not None:
                _copy(image.features.angles[source], self._angles[target])
        records = np.concatenate([part.tokens for part in parts], dtype=np.int32).view(FEATURE)
        upload(pack(records, records[:0], []), self._table)
        return True

    def before_layer(self, stream: ResidualStream, index: int) -> None:
        if index < self._features.shape[1]:
            self._place(stream.hidden, index)

    def _place(self, hidden: Tensor, level: int) -> None:
        place_features(hidden, self._features[:, level], self._table, adds=level > 0)


def _copy(source: Tensor, target: Tensor) -> None:
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
