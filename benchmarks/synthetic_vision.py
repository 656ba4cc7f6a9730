"""Writes a Qwen3-VL with random weights, whose text model has a Qwen3's shape."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.shapes import SHAPES, Shape
from benchmarks.synthetic_model import model_config, write_tokenizer

_PATCHES = {"patch_size": 16, "temporal_patch_size": 2}
_MERGE = 2
_TOWER_8B = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "deepstack_visual_indexes": [8, 16, 24],
}
_TINY_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "deepstack_visual_indexes": [0],
}
# By the field of config.json that names each. They take the vocabulary's last ids.
_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}assistant:"
)
_PROCESSOR = _PATCHES | {
    "processor_class": "Qwen3VLProcessor",
    "merge_size": _MERGE,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    # In pixels. The most is Prong's default of 2,048 tokens, so that both systems see the same.
    "size": {"shortest_edge": 4 * 32**2, "longest_edge": 2048 * 32**2},
}
_PROCESSOR_FILES = {
    "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessorFast"},
    "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
}


def random_vision_model(shape: Shape) -> Any:
    text = model_config(shape).to_diff_dict() | {"model_type": "qwen3_vl_text"}
    sections = [share * shape.head_size // 32 for share in (6, 5, 5)]
    text["rope_parameters"] = shape.rope | {"mrope_section": sections, "mrope_interleaved": True}
    tower = _TINY_TOWER if shape == SHAPES["tiny"] else _TOWER_8B
    sizes = {"spatial_merge_size": _MERGE, "out_hidden_size": shape.hidden}
    config = transformers.Qwen3VLConfig(
        text_config=text,
        vision_config=tower | _PATCHES | sizes,
        tie_word_embeddings=shape.tied,
        **{field: at for at, field in enumerate(_TOKENS, shape.vocab - len(_TOKENS))},
    )
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


def write_vision_model(shape: Shape, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = random_vision_model(shape)
    model.save_pretrained(folder, max_shard_size="4GB")
    for name, fields in _PROCESSOR_FILES.items():
        (folder / name).write_text(json.dumps(_PROCESSOR | fields))
    write_tokenizer(shape.vocab - len(_TOKENS), folder)
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(_TOKENS.values()), special_tokens=True)
    tokenizer.chat_template = _CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
