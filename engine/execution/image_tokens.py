"""An image's tokens, which of them a step holds, and what the step's table says of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from prong.kernels.tables import Records

from ..models.config.images import ImageReading
from ..plan import ImageSpan, PlacedImage


@dataclass(frozen=True, eq=False, repr=False)
class ImageTokens:
    """A `PlacedImage`'s features, in host memory. Text may lie between the tokens that have one."""

    # In the prompt, ascending.
    positions: NDArray[np.integer]
    # [tokens, levels, hidden_size]
    rows: Tensor
    # Under M-RoPE, each token's row of cosines and sines.
    angles: Tensor | None


class ImagePart(NamedTuple):
    """The tokens of one image that a step computes."""

    image: PlacedImage
    # Their indexes in the step.
    tokens: NDArray[np.integer]
    # Their rows among the image's features, and among the step's.
    source: slice
    target: slice


def image_parts(spans: Sequence[ImageSpan]) -> Iterator[ImagePart]:
    used = 0
    for first_token, span, images in spans:
        for image in images:
            positions = image.features.positions
            start, stop = positions.searchsorted((span.start, span.stop)).tolist()
            if count := stop - start:
                tokens = positions[start:stop] - span.start + first_token
                yield ImagePart(image, tokens, slice(start, stop), slice(used, used + count))
                used += count


@dataclass(frozen=True)
class ImageMarker:
    """Writes what images change in a step's `TOKEN` records."""

    reading: ImageReading
    # The first of the spare rows in the table of angles.
    spare_angles_at: int

    def mark(self, records: Records, spans: Sequence[ImageSpan]) -> None:
        for first_token, span, images in spans:
            # A span comes with the offset of the text after its last image.
            offsets = np.array([0, *(image.rope_offset for image in images)])
            own = records[first_token : first_token + len(span)]
            passed = np.searchsorted([image.stop for image in images], own["position"], "right")
            own["rope_offset"] += offsets[passed] - offsets[-1]
        for part in image_parts(spans):
            self._mark_features(records, part)

    def _mark_features(self, records: Records, part: ImagePart) -> None:
        image, tokens, reading = part.image, part.tokens, self.reading
        positions = records["position"][tokens]
        if image.features.angles is not None:
            rows = self.spare_angles_at + np.arange(part.target.start, part.target.stop)
            records["rope_offset"][tokens] = rows - positions
        if image.is_bidirectional:
            records["ahead"][tokens] = ahead = image.stop - 1 - positions
            records["full_ahead"][tokens] = 0 if reading.causal_full_layers else ahead
        if reading.stand_in_id is not None:
            records["id"][tokens] = reading.stand_in_id
