"""Prompts with random features for any tiny model, and tiny checkpoints of each vision family."""

import copy
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
import torch

from prong.engine.request import Picture
from prong.engine.scheduling.sequence_group import Prompt
from prong.engine.vision.placement import EncodedImage, place_images
from tests.support.tokenizers import VOCAB_SIZE, write_byte_level_tokenizer

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


class RandomImage(NamedTuple):
    """A grid of tokens whose features follow from the seed. Every image has the same token ids."""

    seed: int
    rows: int = 4
    columns: int = 5


def image_prompt(model, *parts, dtype=torch.float32, token_id=3):
    """A `Prompt` for `Rig.model`, of lists of ids and `RandomImage`s. The last part is a list."""
    ids, places, images = [], [], []
    for part in parts:
        if not isinstance(part, RandomImage):
            ids += part
            continue
        tokens, generator = part.rows * part.columns, torch.Generator().manual_seed(part.seed)
        rows = torch.randn(tokens, model.images.levels, model.hidden_size, generator=generator)
        digest = hashlib.sha256(repr(part).encode()).digest()
        images.append(EncodedImage(digest, rows.to(dtype), part.columns))
        places += range(len(ids), len(ids) + tokens)
        ids += [token_id] * tokens
    return Prompt(ids, images=tuple(place_images(model, np.array(places), images)))


def taking_images(network, capacity):
    """A Rig's `equip`."""
    return {"takes_images": True}


def noise_image(seed, width=56, height=40):
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def as_picture(image, field="image"):
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
    return Picture(digest, lambda: image, field)


class TinyVision(NamedTuple):
    model_type: str
    # A key of `FAMILIES` in models.py, and what this text model has besides.
    text: str
    text_fields: dict
    vision: dict
    fields: dict
    # The special tokens that config.json names, by field, and the others.
    named_tokens: dict
    other_tokens: list
    # What its chat template writes for an image.
    placeholder: str
    image_processor: dict


_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_LAYERS = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}


def _qwen(model_type, text, section, vision, **text_fields):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": section}
    names = {"image": "image_pad", "video": "video_pad"}
    names |= {name: name for name in ("vision_start", "vision_end")}
    return TinyVision(
        model_type, text, {"rope_parameters": rope, **text_fields}, vision, {},
        {f"{field}_token_id": f"<|{name}|>" for field, name in names.items()}, [],
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "size": {"shortest_edge": 256, "longest_edge": 4096},
        },
    )  # fmt: skip


def _gemma4(model_type, text, vision, processor="Gemma4ImageProcessor", **text_fields):
    named = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
    own = {"image_processor_type": processor, "patch_size": 4, "max_soft_tokens": 70}
    return TinyVision(model_type, text, text_fields, vision, {}, named, [], "<|image|>", own)


def _idefics(model_type, processor):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    return TinyVision(
        model_type, "llama", {"pad_token_id": 0}, _LAYERS | {"image_size": 16}, {"pad_token_id": 0},
        {"image_token_id": "<image>"},
        ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles], "<image>",
        {
            "image_processor_type": processor,
            "size": {"longest_edge": 48},
            "max_image_size": {"longest_edge": 16},
        },
    )  # fmt: skip


_GEMMA4 = _LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
VISION_FAMILIES = {
    "idefics3": _idefics("idefics3", "Idefics3ImageProcessor"),
    "smolvlm": _idefics("smolvlm", "SmolVLMImageProcessor"),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl", "qwen2", [2, 3, 3], _QWEN | {"window_size": 16, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": _qwen("qwen3_vl", "qwen3", [8, 4, 4], _QWEN3, num_hidden_layers=3),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", "qwen3_moe", [4, 2, 2], _QWEN3, mlp_only_layers=[]),
    "qwen3_5": _qwen("qwen3_5", "qwen3_5", [2, 1, 1], _QWEN | {"num_position_embeddings": 36}),
    "qwen3_5_moe": _qwen(
        "qwen3_5_moe", "qwen3_5_moe", [2, 1, 1], _QWEN | {"num_position_embeddings": 36}
    ),
    "gemma3": TinyVision(
        "gemma3", "gemma3", {}, _LAYERS | {"image_size": 48, "vision_use_head": False},
        {"mm_tokens_per_image": 36},
        {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        [], "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
    ),
    # As E2B is: per-layer embeddings, causal images, and clipped projections in the tower.
    "gemma4": _gemma4(
        "gemma4", "gemma4", _GEMMA4 | {"use_clipped_linears": True},
        vocab_size_per_layer_input=VOCAB_SIZE + 32,
    ),
    "gemma4_moe": _gemma4(
        "gemma4", "gemma4_moe", _GEMMA4 | {"standardize": True},
        use_bidirectional_attention="vision",
    ),
    "gemma4_unified": _gemma4(
        "gemma4_unified", "gemma4_unified",
        {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70},
        "Gemma4UnifiedImageProcessor",
    ),
    "mistral3": TinyVision(
        "mistral3", "ministral3", {"model_type": "ministral3"},
        _LAYERS | {"head_dim": 16, "image_size": 64}, {},
        {"image_token_index": "[IMG]"}, ["[IMG_BREAK]", "[IMG_END]"], "[IMG]",
        {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 4,
            "size": {"longest_edge": 64},
        },
    ),
}  # fmt: skip

_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{{ 'PLACEHOLDER' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_vision_model(folder, family, *, published_names=True, seed=0, tower=(), **text_fields):
    """Saves a random float32 model of `VISION_FAMILIES` with all its files; returns the folder.

    Without `published_names`, its tensors are named as in transformers' memory. `tower` changes
    its `vision_config`.
    """
    from transformers import AutoConfig, AutoModelForImageTextToText

    from tests.support.models import FAMILIES, TINY_CONFIG, randomise

    folder, tiny = Path(folder), copy.deepcopy(VISION_FAMILIES[family])
    ids = _write_tokenizer(folder, tiny)
    text = {**TINY_CONFIG, "vocab_size": VOCAB_SIZE + 32, "bos_token_id": None, "eos_token_id": 2}
    text |= copy.deepcopy(FAMILIES[tiny.text]) | tiny.text_fields | text_fields
    del text["family"]
    config = AutoConfig.for_model(
        tiny.model_type, text_config=text, vision_config=tiny.vision | dict(tower),
        tie_word_embeddings=text["tie_word_embeddings"], **tiny.fields, **ids,
    )  # fmt: skip
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    randomise(model, seed)
    values = {"_min": -1.5, "_max": 1.5, "std_bias": 0.5, "std_scale": 0.3}
    for name, buffer in model.named_buffers():
        for value in (each for end, each in values.items() if name.endswith(end)):
            buffer.fill_(value)
    model.save_pretrained(folder, save_original_format=published_names)
    if tiny.model_type.startswith("gemma4"):
        processor = {"processor_config.json": {"image_processor": tiny.image_processor}}
    else:
        processor = {"preprocessor_config.json": tiny.image_processor}
    for name, fields in processor.items():
        (folder / name).write_text(json.dumps(fields))
    return folder


def _write_tokenizer(folder, tiny):
    """Returns the fields of config.json that name its tokens."""
    write_byte_level_tokenizer(folder)
    path = str(folder / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.add_special_tokens([*tiny.named_tokens.values(), *tiny.other_tokens])
    tokenizer.save(path)
    path = folder / "tokenizer_config.json"
    template = _TEMPLATE.replace("PLACEHOLDER", tiny.placeholder)
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"chat_template": template}))
    return {field: tokenizer.token_to_id(token) for field, token in tiny.named_tokens.items()}
