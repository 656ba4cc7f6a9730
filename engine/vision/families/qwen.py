"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: a token for each square of an image that keeps its shape."""

from typing import Any, ClassVar

from ...checkpoint.json_fields import JsonFields
from ..family import Blocks, Layout, Pixels, Spell, Stated, VisionFamily, inner

# Enough for Qwen3 to read 1920 x 1080 unscaled. The models' own limit is eight times as much.
USUAL_MOST_TOKENS = 2048
_EVERY = {"depth": 27, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN3 = _EVERY | {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "patch_size": 16,
    "num_position_embeddings": 2304,
}
_QWEN2_5 = _EVERY | {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14}


class Qwen3(VisionFamily):
    defaults: ClassVar = _QWEN3 | {"deepstack_visual_indexes": [8, 16, 24]}
    parts = ("visual",)
    processor_class = "Qwen2VLImageProcessorPil"
    options = ("min_pixels", "max_pixels", "size")
    _usual_id, _is_gated, _has_deepstack = 151_655, False, True

    def __init__(self, stated: Stated) -> None:
        vision, own, asked = stated.vision, stated.image_processor, stated.asked
        self.placeholder_id = self.feature_id = stated.config.count(
            "image_token_id", self._usual_id
        )
        patch, self._merge = vision.count("patch_size"), vision.count("spatial_merge_size")
        area = (patch * self._merge) ** 2
        least, most = _pixel_range(own, 56 * 56, 28 * 28 * 1280)
        least, most = _pixel_range(asked, least, min(most, USUAL_MOST_TOKENS * area))
        if asked.has("min_pixels") and not asked.has("max_pixels"):
            most = max(least, most)
        size = {"shortest_edge": min(least, most), "longest_edge": most}
        self.settings = {**own.values, "size": size, "min_pixels": None, "max_pixels": None}

        width, deep = vision.count("hidden_size"), vision.listed("deepstack_visual_indexes", int)
        blocks = Blocks(
            vision.count("depth"), width, vision.count("intermediate_size"), self._is_gated
        )
        levels, merged = 1 + len(deep) * self._has_deepstack, width * self._merge**2
        inputs = 3 * vision.count("temporal_patch_size") * patch**2
        self.parameters = (
            blocks.parameters
            + width * (inputs + 1 + vision.count("num_position_embeddings", 0, least=0))
            + levels * (merged + 3) * (merged + stated.text_width)
        )
        patches = most // patch**2
        # The pixels are there in float32 too, and the features twice.
        self.working_values = (
            blocks.working_values(patches, float32_rope=True)
            + 3 * inputs * patches
            + 2 * levels * stated.text_width * (most // area)
        )

    def layout(self, pixels: Pixels, spell: Spell) -> Layout:
        rows, columns = (pixels["image_grid_thw"][0, 1:] // self._merge).tolist()
        return Layout(spell(self.feature_id) * rows * columns, rows * columns, columns)

    def encode(self, model: Any, pixels: Pixels) -> list[Any]:
        # `get_image_features` splits the deeper levels by image in some releases only.
        patches = pixels["pixel_values"].to(model.visual.dtype)
        found = model.visual(patches, grid_thw=pixels["image_grid_thw"], return_dict=True)
        return [found.pooler_output, *(found.deepstack_features if self._has_deepstack else [])]


class Qwen35(Qwen3):
    _usual_id, _has_deepstack = 248_056, False


class Qwen25(Qwen3):
    defaults: ClassVar = _QWEN2_5
    _is_gated, _has_deepstack = True, False


def _pixel_range(fields: JsonFields, least: int, most: int) -> tuple[int, int]:
    """The fewest and the most pixels of a resized image, which have two spellings."""
    size = inner(fields, "size")
    return (
        fields.count("min_pixels", size.count("shortest_edge", least)),
        fields.count("max_pixels", size.count("longest_edge", most)),
    )
