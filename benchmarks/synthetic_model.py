"""Writes a model folder with a real model's shape and random weights.

python -m benchmarks.synthetic_model qwen3-8b FOLDER
"""

import argparse
import itertools
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import pre_tokenizers

from benchmarks.quantised import quantised, quantization_config
from benchmarks.shapes import SHAPES, Shape

_EOS = "<|endoftext|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}assistant:"
)


def model_config(shape: Shape) -> Any:
    experts = {
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.chosen,
        "moe_intermediate_size": shape.intermediate,
        "norm_topk_prob": True,
    }
    recurrent = ("linear_num_key_heads", "linear_num_value_heads")
    return transformers.AutoConfig.for_model(
        shape.family,
        vocab_size=shape.vocab,
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        head_dim=shape.head_size,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=shape.context,
        rope_parameters=dict(shape.rope),
        eos_token_id=0,
        dtype="bfloat16",
        **(experts if shape.experts else {}),
        **dict(zip(recurrent, shape.recurrent_heads or (), strict=False)),
    )


def write_config(shape: Shape, folder: Path) -> None:
    """config.json alone, which is all that compiling a model's kernels needs."""
    config = model_config(shape)
    if shape.form != "plain":
        config.quantization_config = quantization_config(shape.form)
    config.save_pretrained(folder)


def random_model(shape: Shape) -> Any:
    return transformers.AutoModelForCausalLM.from_config(model_config(shape), dtype=torch.bfloat16)


def write_model(shape: Shape, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = random_model(shape)
    tensors = None
    if shape.form != "plain":
        tensors = quantised(model.state_dict(), shape.form)
        model.config.quantization_config = quantization_config(shape.form)
    model.save_pretrained(folder, state_dict=tensors, max_shard_size="4GB")
    write_tokenizer(shape.vocab, folder)


def write_tokenizer(vocab: int, folder: Path) -> None:
    """Qwen's kind, with a merge for each short word, so that it has the usual costs."""
    letters = (itertools.product(string.ascii_lowercase, repeat=count) for count in range(1, 5))
    words = ("Ġ" + "".join(word) for word in itertools.chain(*letters))
    pieces = itertools.chain([_EOS], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    ids = dict(zip(pieces, range(vocab), strict=False))
    merges = [(piece[:-1], piece[-1]) for piece in ids if piece[0] == "Ġ" != piece]
    transformers.Qwen2Tokenizer(ids, merges, chat_template=_CHAT_TEMPLATE).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_model(SHAPES[arguments.shape], arguments.folder)
