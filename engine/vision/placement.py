"""Finds the tokens of a prompt that take each image's features, and their positions for rope."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..execution.image_tokens import ImageTokens
from ..models.config.description import ModelDescription
from ..models.layers.rope import mrope_rows
from ..plan import PlacedImage


class EncodedImage(NamedTuple):
    digest: bytes
    # [tokens, levels, hidden_size], in host memory.
    rows: Tensor
    # How many tokens are in a row of the image, for M-RoPE.
    columns: int


def place_images(
    model: ModelDescription, places: NDArray[np.integer], images: Iterable[EncodedImage]
) -> Iterator[PlacedImage]:
    """`places` are the indexes in the prompt of all the images' tokens, in order."""
    reading, offset = model.images, 0
    for digest, rows, columns in images:
        own, places, angles = places[: len(rows)], places[len(rows) :], None
        start, stop = int(own[0]), int(own[-1]) + 1
        if reading.rope_axes:
            index = torch.arange(len(rows), device="cpu")
            grid = torch.stack([torch.zeros_like(index), index // columns, index % columns], 1)
            angles = mrope_rows(model.full_heads, start + offset + grid, reading.rope_axes)
            # The text goes on after the image's longer side.
            offset += max(len(rows) // columns, columns) - len(rows)
        features = ImageTokens(own, rows, angles)
        yield PlacedImage(start, stop, digest, reading.is_bidirectional, offset, features)
