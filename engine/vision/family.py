"""What a family of vision models declares. Importing it imports neither torch nor transformers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..checkpoint.json_fields import JsonFields

if TYPE_CHECKING:
    from torch import Tensor

# What an image processor makes of one image.
Pixels = Mapping[str, Any]
# The text of a token id.
Spell = Callable[[int], str]


class Layout(NamedTuple):
    """What takes the place of an image's placeholder."""

    text: str
    # Those of the text's tokens that have a feature.
    tokens: int
    # How many of them are in a row, for M-RoPE.
    columns: int = 0


class Blocks(NamedTuple):
    """The transformer blocks of a tower."""

    depth: int
    width: int
    mlp_width: int
    is_gated: bool = False

    @property
    def parameters(self) -> int:
        """With room for every bias and norm that a family may have."""
        matrices = self.width * (4 * self.width + (2 + self.is_gated) * self.mlp_width)
        return self.depth * (matrices + 10 * self.width + 2 * self.mlp_width)

    def working_values(self, patches: int, float32_rope: bool = False) -> int:
        """The most that is alive at once, in a fused attention or in the MLP, with some spare."""
        in_attention = (26 if float32_rope else 20) * self.width
        return patches * max(in_attention, 8 * self.width + (2 + self.is_gated) * self.mlp_width)


@dataclass(frozen=True)
class Stated:
    """All that is said of a tower and its processor."""

    # The whole config.json, and its `vision_config` with the family's defaults.
    config: JsonFields
    vision: JsonFields
    # The image processor's own settings, and those of processor_config.json around them.
    image_processor: JsonFields
    processor: JsonFields
    # MM_PROCESSOR_KWARGS
    asked: JsonFields
    # The text model's hidden size.
    text_width: int


class VisionFamily(ABC):
    """One checkpoint's way from an image to its tokens and their features."""

    # What transformers assumes for a field that `vision_config` leaves out.
    defaults: ClassVar[Mapping[str, Any]]
    # The modules of transformers' model that make features.
    parts: ClassVar[tuple[str, ...]]
    # The name of transformers' image processor.
    processor_class: ClassVar[str]
    # What MM_PROCESSOR_KWARGS may set.
    options: ClassVar[tuple[str, ...]] = ()

    # The token that a chat template writes for an image, and the one that takes a feature.
    placeholder_id: int
    feature_id: int
    # What the image processor is made with.
    settings: Mapping[str, Any]
    # Bounds on the tower's weights, and on the values that the largest image keeps alive in it.
    parameters: int
    working_values: int

    @abstractmethod
    def __init__(self, stated: Stated) -> None: ...

    def process(self, processor: Any, image: Any) -> Pixels:
        pixels: Pixels = processor(image, return_tensors="pt")
        return pixels

    @abstractmethod
    def layout(self, pixels: Pixels, spell: Spell) -> Layout: ...

    @abstractmethod
    def encode(self, model: Any, pixels: Pixels) -> list[Tensor]:
        """[tokens, hidden_size] for each level. `model` is transformers', with only its `parts`."""

    def older_name(self, name: str) -> str:
        """What published checkpoints call a tensor of that model."""
        return name


def inner(fields: JsonFields, name: str) -> JsonFields:
    return JsonFields(fields.path, fields.section(name))
