"""A model that would run wrongly is refused: by its config alone, or else by the self-check."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.model_parts import find_parts
from tests.engine.fallback.tiny_models import SIZES, save_random, start, tiny_config

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}


def read(folder, model_type, fields, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **fields}))
    return find_parts(EngineConfig(str(folder), **settings)).model


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("made_up", {"auto_map": {"AutoConfig": "code.Config"}}, "runs no code from a checkpoint"),
        ("t5", {}, "encoder-decoder"),
        ("mamba", {}, "layers of type|no position_ids|attention interface"),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "type conv"),
        ("llama4_text", {}, "chunked_attention"),
        ("bloom", {}, "attention interface"),
        ("falcon", {"alibi": True}, "ALiBi|attention interface"),
        ("vaultgemma", {"num_hidden_layers": 1}, "soft-capping"),
        ("doge", {"num_hidden_layers": 1}, "mask or bias of its own"),
        ("olmo2", SIZES | {"rope_parameters": LONGROPE}, "longrope"),
        ("olmo2", {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "not a causal language"),
        ("bert", {"num_hidden_layers": 1}, "neither causal"),
        ("roberta", {"is_decoder": True, "num_hidden_layers": 1}, "numbers its positions"),
        ("gpt2", {"n_embd": 10, "n_head": 3}, "fails in transformers"),
    ],
)
def test_refused_by_name_with_no_weights(tmp_path, model_type, fields, reason):
    with pytest.raises(StartupError, match=rf"model_type {model_type}\) is not .*({reason})"):
        read(tmp_path, model_type, fields)


def test_quantising_at_load_is_refused(tmp_path):
    with pytest.raises(StartupError, match="quantised"):
        read(tmp_path, "gpt2", {}, quantization="fp8")


def test_a_model_that_counts_its_own_positions_is_refused(tmp_path, monkeypatch):
    def forward(_, hidden):
        return hidden * (torch.arange(hidden.shape[1], device=hidden.device) // 8192)[:, None]

    monkeypatch.setattr(Olmo2MLP, "forward", forward)
    with pytest.raises(StartupError, match="counts positions itself"):
        read(tmp_path, "olmo2", SIZES)


def test_the_context_ends_where_transformers_cache_and_mask_part(tmp_path):
    assert read(tmp_path, "olmo2", SIZES | {"sliding_window": 100}).max_context == 100


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_finds_tokens_that_mix_outside_attention(tmp_path, monkeypatch, dtype):
    save_random(tmp_path, tiny_config("olmo2"))
    monkeypatch.setattr(Olmo2MLP, "forward", lambda _, hidden: hidden.cumsum(1))
    with pytest.raises(StartupError, match=r"Olmo2ForCausalLM.*differs on the paged cache"):
        start(tmp_path, dtype=dtype)


def test_weights_are_whole_and_in_safetensors(tmp_path):
    save_random(tmp_path, tiny_config("olmo2"))
    path = tmp_path / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name: each for name, each in weights.items() if name != "model.norm.weight"}, path)
    with pytest.raises(StartupError, match=r"lack model\.norm\.weight"):
        start(tmp_path)
    path.unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="saved as safetensors"):
        start(tmp_path)
