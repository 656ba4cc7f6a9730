"""Mistral 3, whose tower is Pixtral's: rows of tokens, each of which ends in a break."""

from typing import Any, ClassVar

from ..family import Blocks, Layout, Pixels, Spell, Stated, VisionFamily, inner


class Mistral3(VisionFamily):
    defaults: ClassVar = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "patch_size": 16,
    }
    parts = ("vision_tower", "multi_modal_projector")
    processor_class = "PixtralImageProcessorPil"
    options = ("size",)

    def __init__(self, stated: Stated) -> None:
        config, vision, own = stated.config, stated.vision, stated.image_processor
        if config.values.get("vision_feature_layer", -1) != -1:
            raise config.invalid("vision_feature_layer", "-1")
        self.placeholder_id = self.feature_id = config.count("image_token_index", 10)
        self._break = str(stated.processor.values.get("image_break_token", "[IMG_BREAK]"))
        self._end = str(stated.processor.values.get("image_end_token", "[IMG_END]"))
        patch, merge = vision.count("patch_size"), config.count("spatial_merge_size", 2)
        self._side = side = patch * merge
        edge = inner(own, "size").count("longest_edge", 1024)
        edge = inner(stated.asked, "size").count("longest_edge", edge)
        self.settings = {**own.values, "size": {"longest_edge": edge}, "patch_size": side}

        width, text = vision.count("hidden_size"), stated.text_width
        blocks = Blocks(
            vision.count("num_hidden_layers"), width, vision.count("intermediate_size"), True
        )
        self.parameters = (
            blocks.parameters
            + width * (3 * patch**2 + 2 + merge**2 * width)
            + text * (width + text + 2)
        )
        tokens = (-(-edge // side)) ** 2
        patches = tokens * merge**2
        # Its attention takes a mask for every pair of patches, of which torch may make a copy.
        self.working_values = (
            blocks.working_values(patches)
            + patches * (9 * patch**2 + 2 * patches)
            + 2 * tokens * text
        )

    def layout(self, pixels: Pixels, spell: Spell) -> Layout:
        rows, columns = (int(each) // self._side for each in pixels["image_sizes"][0])
        text = self._break.join([spell(self.feature_id) * columns] * rows) + self._end
        return Layout(text, rows * columns)

    def encode(self, model: Any, pixels: Pixels) -> list[Any]:
        # `get_image_features` would keep the output of every layer.
        sizes = pixels["image_sizes"].tolist()
        patches = model.vision_tower(pixels["pixel_values"], image_sizes=sizes).last_hidden_state
        return [model.multi_modal_projector(patches[0], sizes)]
