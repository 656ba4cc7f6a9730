"""Gemma 3, which scales every image to one square, and Gemma 4, which keeps its shape."""

from typing import Any, ClassVar

from ..family import Blocks, Layout, Pixels, Spell, Stated, VisionFamily

_SOFT_TOKENS = (70, 140, 280, 560, 1120)


class Gemma3(VisionFamily):
    defaults: ClassVar = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "image_size": 224,
        "patch_size": 16,
    }
    parts = ("vision_tower", "multi_modal_projector")
    processor_class = "Gemma3ImageProcessorPil"

    def __init__(self, stated: Stated) -> None:
        config, vision = stated.config, stated.vision
        self.placeholder_id = config.count("boi_token_index", 255_999)
        self.feature_id = config.count("image_token_index", 262_144)
        self._end_id = config.count("eoi_token_index", 256_000)
        self._tokens = config.count("mm_tokens_per_image", 256)
        self.settings = {**stated.image_processor.values, "do_pan_and_scan": False}

        width, patch = vision.count("hidden_size"), vision.count("patch_size")
        patches = (vision.count("image_size") // patch) ** 2
        # SigLIP's pooling head is as large as a block.
        depth = vision.count("num_hidden_layers") + vision.flag("vision_use_head", True)
        blocks = Blocks(depth, width, vision.count("intermediate_size"))
        self.parameters = blocks.parameters + width * (
            3 * patch**2 + patches + 4 + stated.text_width
        )
        self.working_values = (
            blocks.working_values(patches)
            + 9 * patch**2 * patches
            + 2 * self._tokens * stated.text_width
        )

    def layout(self, pixels: Pixels, spell: Spell) -> Layout:
        image = spell(self.placeholder_id) + spell(self.feature_id) * self._tokens
        return Layout(f"\n\n{image}{spell(self._end_id)}\n\n", self._tokens)

    def encode(self, model: Any, pixels: Pixels) -> list[Any]:
        return [model.get_image_features(pixels["pixel_values"], return_dict=True).pooler_output[0]]

    def older_name(self, name: str) -> str:
        return name.replace("vision_tower.", "vision_tower.vision_model.")


class Gemma4(VisionFamily):
    defaults: ClassVar = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "position_embedding_size": 10_240,
        "patch_size": 16,
        "pooling_kernel_size": 3,
    }
    parts: ClassVar[tuple[str, ...]] = ("vision_tower", "embed_vision")
    processor_class = "Gemma4ImageProcessorPil"
    options = ("max_soft_tokens",)

    def __init__(self, stated: Stated) -> None:
        config, own = stated.config, stated.image_processor
        self.placeholder_id = self.feature_id = config.count("image_token_id", 258_880)
        self._start_id = config.count("boi_token_id", 255_999)
        self._end_id = config.count("eoi_token_id", 258_882)
        source = stated.asked if stated.asked.has("max_soft_tokens") else own
        if (tokens := source.count("max_soft_tokens", 280)) not in _SOFT_TOKENS:
            raise source.invalid("max_soft_tokens", f"one of {_SOFT_TOKENS}")
        self.settings = {**own.values, "max_soft_tokens": tokens}
        self._read_tower(stated, tokens)

    def _read_tower(self, stated: Stated, tokens: int) -> None:
        vision = stated.vision
        width, inputs = vision.count("hidden_size"), 3 * vision.count("patch_size") ** 2
        blocks = Blocks(
            vision.count("num_hidden_layers"), width, vision.count("intermediate_size"), True
        )
        self.parameters = blocks.parameters + width * (
            inputs + 2 * vision.count("position_embedding_size") + 2 + stated.text_width
        )
        patches = tokens * vision.count("pooling_kernel_size") ** 2
        # Padding makes attention take a mask for every pair of patches.
        self.working_values = (
            blocks.working_values(patches)
            + patches * (5 * inputs + 2 * patches)
            + 2 * tokens * stated.text_width
        )

    def layout(self, pixels: Pixels, spell: Spell) -> Layout:
        tokens = int(pixels["num_soft_tokens_per_image"][0])
        text = spell(self._start_id) + spell(self.feature_id) * tokens + spell(self._end_id)
        return Layout(text, tokens)

    def encode(self, model: Any, pixels: Pixels) -> list[Any]:
        found = model.get_image_features(
            pixels["pixel_values"], pixels["image_position_ids"], return_dict=True
        )
        return [found.pooler_output[0]]


class Gemma4Unified(Gemma4):
    """It has no tower: each token's square of pixels is projected on its own."""

    defaults: ClassVar = {
        "mm_embed_dim": 3840,
        "mm_posemb_size": 1120,
        "patch_size": 16,
        "pooling_kernel_size": 3,
    }
    parts = ("embed_vision",)

    def _read_tower(self, stated: Stated, tokens: int) -> None:
        vision = stated.vision
        side = vision.count("patch_size") * vision.count("pooling_kernel_size")
        # Its own processor needs torchvision. Gemma 4's cuts the same squares, if it pools none.
        self.settings = {**self.settings, "patch_size": side, "pooling_kernel_size": 1}
        width, inputs = vision.count("mm_embed_dim"), 3 * side**2
        self.parameters = 2 * inputs + width * (
            inputs + 2 * vision.count("mm_posemb_size") + 5 + stated.text_width
        )
        self.working_values = tokens * (5 * inputs + 12 * width + 2 * stated.text_width)

    def older_name(self, name: str) -> str:
        if "multimodal_embedder." in name:
            return name.replace("multimodal_embedder.", "")
        return name.replace("embed_vision.", "vision_embedder.")
