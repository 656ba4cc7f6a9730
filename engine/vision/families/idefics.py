"""SmolVLM and Idefics3: an image is cut into tiles, and then shown whole as one more."""

from typing import Any, ClassVar

from ..family import Blocks, Layout, Pixels, Spell, Stated, VisionFamily, inner

_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"
# Tiles go through the tower this many at a time, which bounds its memory.
_TILES_AT_ONCE = 6


class Idefics3(VisionFamily):
    defaults: ClassVar = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "image_size": 224,
        "patch_size": 32,
    }
    parts = ("vision_model", "connector")
    processor_class = "Idefics3ImageProcessorPil"
    options = ("size", "do_image_splitting")

    def __init__(self, stated: Stated) -> None:
        vision, asked = stated.vision, stated.asked
        self.placeholder_id = self.feature_id = stated.config.count("image_token_id", 128_257)
        settings = dict(stated.image_processor.values)
        if asked.has("size"):
            settings["size"] = {"longest_edge": inner(asked, "size").count("longest_edge")}
        if asked.has("do_image_splitting"):
            settings["do_image_splitting"] = asked.flag("do_image_splitting")
        self.settings = settings

        width, patch = vision.count("hidden_size"), vision.count("patch_size")
        patches = (vision.count("image_size") // patch) ** 2
        merged = stated.config.count("scale_factor", 2) ** 2
        self._tile_tokens = patches // merged
        blocks = Blocks(vision.count("num_hidden_layers"), width, vision.count("intermediate_size"))
        self.parameters = blocks.parameters + width * (
            3 * patch**2 + patches + 3 + merged * stated.text_width
        )
        edge = inner(stated.image_processor.updated(settings), "size").count("longest_edge", 1456)
        tiles = (-(-edge // vision.count("image_size"))) ** 2 + 1
        self.working_values = (
            blocks.working_values(_TILES_AT_ONCE * patches)
            + _TILES_AT_ONCE * patches * 9 * patch**2
            + 3 * tiles * self._tile_tokens * stated.text_width
        )

    def process(self, processor: Any, image: Any) -> Pixels:
        # One image's tiles are all of one size, so they need no padding and no mask.
        pixels: Pixels = processor(
            image, return_tensors="pt", return_row_col_info=True, do_pad=False
        )
        return pixels

    def layout(self, pixels: Pixels, spell: Spell) -> Layout:
        rows, columns = int(pixels["rows"][0][0]), int(pixels["cols"][0][0])
        tile = spell(self.feature_id) * self._tile_tokens
        lines = [
            "".join(f"{_BORDER}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        text = f"{tiles}{_BORDER}{_WHOLE}{tile}{_BORDER}"
        return Layout(text, (rows * columns + 1) * self._tile_tokens)

    def encode(self, model: Any, pixels: Pixels) -> list[Any]:
        import torch

        runs = pixels["pixel_values"].split(_TILES_AT_ONCE, dim=1)
        found = [model.get_image_features(run, return_dict=True).pooler_output for run in runs]
        # A part is a tile or a whole run, by the release of transformers.
        return [torch.cat([part for parts in found for part in parts])]


class SmolVlm(Idefics3):
    processor_class = "SmolVLMImageProcessorPil"
