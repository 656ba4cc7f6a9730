"""transformers' own way from a chat with images to logits, and a Rig that has a `Vision`."""

import importlib
import sys
from unittest import mock

import torch
import transformers
from transformers import AutoModelForImageTextToText, AutoTokenizer

from prong.engine.checkpoint.hub import fetch_metadata
from prong.engine.config import EngineConfig
from prong.engine.request import go_on
from prong.engine.vision.encoder import Vision
from prong.engine.vision.files import find_vision
from tests.support.images import VISION_FAMILIES, as_picture, taking_images
from tests.support.rig import Rig


class SeeingRig(Rig):
    def __init__(self, model, *, settings=None, dtype=torch.float32, **options):
        super().__init__(model, settings=settings, dtype=dtype, equip=taking_images, **options)
        config = EngineConfig(str(model), **(settings or {}))
        self.found = find_vision(fetch_metadata(config), config)
        self.vision = Vision(
            self.found, config, self.model, self.tokenizer, dtype, self.runner.device, self.capacity
        )

    def prompt(self, text, *images, tick=go_on):
        return self.vision.prompt(text, [as_picture(each) for each in images], tick)


def chat_text(family, images=2):
    shown = " And then the dog: ".join([VISION_FAMILIES[family].placeholder] * images)
    return f"<|im_start|>user\nA river runs{shown} What is it?<|im_end|>\n<|im_start|>assistant\n"


def load_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def tiny_inputs(folder, family, text, images):
    """By the family's processor, without its video and audio halves, which need torchvision."""
    tiny = VISION_FAMILIES[family]
    kind = tiny.model_type
    tokens = {
        field.rpartition("_")[0]: token
        for field, token in tiny.named_tokens.items()
        if kind.startswith("gemma")
    }
    if kind.startswith("gemma4"):
        tokens |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|endoftext|>")
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=tokens)
    name = tiny.image_processor["image_processor_type"].replace("Unified", "") + "Pil"
    image_processor = getattr(transformers, name).from_pretrained(folder)
    name, fields = {
        "idefics3": ("Idefics3", {"image_seq_len": 4}),
        "smolvlm": ("Idefics3", {"image_seq_len": 4}),
        "qwen2_5_vl": ("Qwen2_5_VL", {}),
        "gemma3": ("Gemma3", {"image_seq_length": 36}),
        "gemma4": ("Gemma4", {"feature_extractor": None, "video_processor": None}),
        "gemma4_unified": ("Gemma4", {"feature_extractor": None, "video_processor": None}),
        "mistral3": ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
    }.get(kind, ("Qwen3VL", {}))
    home = transformers
    if kind == "mistral3":
        home = _without_torchvision("pixtral.processing_pixtral")
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        processor = getattr(home, f"{name}Processor")(
            image_processor=image_processor, tokenizer=tokenizer, **fields
        )
    inputs = processor(text=[text], images=[images], return_tensors="pt")
    return _merge_patches(inputs) if kind == "gemma4_unified" else inputs


def _without_torchvision(name):
    """One of transformers' modules, for a part of it that never uses torchvision."""
    stand_ins = {
        f"torchvision{part}": mock.Mock() for part in ("", ".transforms", ".transforms.v2")
    }
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module(f"transformers.models.{name}")
    finally:
        for each in stand_ins:
            del sys.modules[each]


def _merge_patches(inputs):
    """Takes Gemma 4's patches through the unified processor's last step."""
    module = _without_torchvision("gemma4_unified.image_processing_gemma4_unified")
    merged = []
    for patches, places in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        real = places[:, 0] >= 0
        both = module.patches_merge(patches[real], places[real], real.sum().item() // 9)
        merged.append(module.pad_along_first_dim(*both, 70))
    patches, places = map(torch.stack, zip(*merged, strict=True))
    # With its other caches, this model leaves out its own `create_masks_for_vision_model`.
    cache = {"cache_implementation": "static"}
    return {**inputs, "pixel_values": patches, "image_position_ids": places, **cache}


def assert_generates_as(model, inputs, rig, prompt, tokens=6, tolerance=3e-4):
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    exact = model.generate(
        **inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    (choice,) = rig.run(prompt, temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=20)
    assert choice.token_ids == exact.sequences[0, len(prompt) :].tolist()
    for found, logits in zip(choice.logprobs, exact.logits, strict=True):
        ids, logprobs = zip(*found.top, strict=True)
        expected = logits[0].log_softmax(0)[list(ids)]
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=tolerance, rtol=0)
    return choice
