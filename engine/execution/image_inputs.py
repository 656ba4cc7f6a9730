"""Puts images' features in the place of their tokens' embeddings."""

from ..models.decoder import Decoder
from ..models.layers.stream import ResidualStream
from ..plan import ImageSpan
from .capacity import Capacity


class ImageInputs:
    """A step's image features, in fixed buffers."""

    def __init__(self, decoder: Decoder, capacity: Capacity) -> None: ...

    def load_kernels(self) -> None: ...

    def upload(self, spans: list[ImageSpan]) -> bool:
        """Returns whether any of the step's tokens has a feature."""
        raise NotImplementedError

    def before_layer(self, stream: ResidualStream, index: int) -> None: ...
