import json
import random
from dataclasses import astuple

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from prong.engine.errors import StartupError
from prong.engine.models.config.description import read_description
from tests.support.models import FAMILIES, write_tiny_model

MODEL_TYPES = ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gpt_oss"]
ABSENT = object()
# Every field is offered to every family, since some must ignore it.
FIELD_VALUES = {
    "vocab_size": [1000],
    "hidden_size": [512, 1024],
    "intermediate_size": [96],
    "num_attention_heads": [32, 64],
    "num_key_value_heads": [2, 8],
    "head_dim": [32, 256],
    "num_experts": [16],
    "num_experts_per_tok": [3],
    "moe_intermediate_size": [48],
    "norm_topk_prob": [True, False],
    "decoder_sparse_step": [2],
    "mlp_only_layers": [[1], [0, 2]],
    "rms_norm_eps": [1e-5],
    "attention_bias": [True, False],
    "mlp_bias": [True, False],
    "tie_word_embeddings": [True, False],
    "use_sliding_window": [True, True, False],
    "sliding_window": [None, 100],
    "max_window_layers": [0, 2],
    "max_position_embeddings": [777],
    "eos_token_id": [None, 5, [5, 7]],
    "rope_theta": [1e6],
    "rope_scaling": [None],
    "torch_dtype": ["bfloat16", "float16"],
}


def write_config(folder, generation=None, **fields):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | fields))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def experts_view(layers):
    routed = {
        index: layer.mlp for index, layer in enumerate(layers) if hasattr(layer.mlp, "experts")
    }
    for mlp in routed.values():
        router = mlp.router if hasattr(mlp, "router") else mlp.gate
        inner = mlp.experts.down_proj[0].numel() // router.hidden_dim
        renormalise = getattr(router, "norm_topk_prob", True)
        return len(router.weight), router.top_k, inner, set(routed), renormalise
    return None


def transformers_view(folder):
    """Read from the modules that transformers builds, since they ignore some config fields."""
    config = AutoConfig.from_pretrained(folder)
    dtype = str(config.dtype or torch.float32).removeprefix("torch.")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layers = model.model.layers
    attention = layers[0].self_attn
    ups = [layer.mlp.up_proj for layer in layers if hasattr(layer.mlp, "up_proj")]
    shared_window = config.sliding_window if config.model_type in ("mistral", "mixtral") else None
    eos = config.eos_token_id
    return {
        "vocab_size": model.lm_head.out_features,
        "hidden_size": model.lm_head.in_features,
        "intermediate_size": ups[0].out_features if ups else config.intermediate_size,
        "layers": len(layers),
        "heads": attention.q_proj.out_features // attention.head_dim,
        "kv_heads": attention.k_proj.out_features // attention.head_dim,
        "head_dim": attention.head_dim,
        "norm_eps": model.model.norm.variance_epsilon,
        "qkv_bias": attention.q_proj.bias is not None,
        "attention_bias": attention.o_proj.bias is not None,
        "mlp_bias": any(up.bias is not None for up in ups),
        "experts": experts_view(layers),
        "attention_sinks": hasattr(attention, "sinks"),
        "qk_norm": hasattr(attention, "q_norm"),
        "tied_embeddings": model.lm_head.weight is model.model.embed_tokens.weight,
        "windows": tuple(
            getattr(layer.self_attn, "sliding_window", shared_window) or 0 for layer in layers
        ),
        "max_context": config.max_position_embeddings,
        "checkpoint_dtype": dtype,
        "eos_ids": set(eos if isinstance(eos, list) else [eos]) - {None},
        "theta": config.rope_parameters["rope_theta"],
    }


def assert_matches_transformers(folder):
    description = read_description(folder)
    ours = vars(description) | vars(description.full_heads) | vars(description.traits)
    ours["qkv_bias"] |= description.attention_bias
    ours["theta"] = ours["rope"].theta
    ours["experts"] = description.experts and astuple(description.experts)[:5]
    expected = transformers_view(folder)
    if ours["rope"].kind == "yarn":
        del expected["max_context"]
    assert {name: ours[name] for name in expected} == expected


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_an_empty_config_gets_the_familys_defaults(tmp_path, model_type):
    assert_matches_transformers(write_config(tmp_path, model_type=model_type))
    assert read_description(tmp_path).family == model_type


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_random_configs_match_transformers_in_both_spellings(tmp_path, model_type):
    rng = random.Random(model_type)
    for _ in range(15):
        drawn = {name: rng.choice([ABSENT, *values]) for name, values in FIELD_VALUES.items()}
        fields = {name: value for name, value in drawn.items() if value is not ABSENT}
        write_config(tmp_path, model_type=model_type, num_hidden_layers=3, **fields)
        assert_matches_transformers(tmp_path)
        old_spelling = read_description(tmp_path)

        AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
        assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
        assert read_description(tmp_path) == old_spelling


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_layer_types_choose_the_sliding_layers(tmp_path, model_type):
    write_config(
        tmp_path,
        model_type=model_type,
        num_hidden_layers=3,
        head_dim=128,
        use_sliding_window=True,
        sliding_window=50,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    )
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"type": "linear", "factor": 2.5}, 2500),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 800}, 3200),
        ({"rope_type": "yarn", "factor": 4}, 4000),
        ({"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 250}, 1000),
        (FAMILIES["llama3_rope"]["rope_parameters"], 1000),
    ],
)
def test_scaling_stretches_the_context(tmp_path, rope, context):
    write_config(tmp_path, max_position_embeddings=1000, rope_scaling=rope)
    assert read_description(tmp_path).max_context == context


@pytest.mark.parametrize(
    ("fields", "generation", "expected"),
    [
        ({"eos_token_id": 5}, {"eos_token_id": [6, 7]}, {5, 6, 7}),
        ({"eos_token_id": 0}, {}, {0}),
        ({"eos_token_id": None}, {"eos_token_id": None}, set()),
        ({}, {"eos_token_id": 9}, {9}),
        ({"eos_token_id": [-1, 3, 32000]}, None, {3}),
    ],
)
def test_eos_ids_come_from_both_files(tmp_path, fields, generation, expected):
    assert read_description(write_config(tmp_path, generation, **fields)).eos_ids == expected


def test_sampling_defaults_are_those_stated(tmp_path):
    stated = {"temperature": 0.6, "top_k": 20, "min_p": 0.0, "repetition_penalty": 1.05}
    write_config(tmp_path, stated | {"top_p": None, "max_new_tokens": 9})
    assert read_description(tmp_path).sampling_defaults == stated
    assert read_description(tmp_path).max_new_tokens == 9


def test_an_embedding_model_is_refused_though_its_config_is_a_generators(tmp_path):
    write_config(tmp_path, model_type="qwen3", architectures=["Qwen3ForCausalLM"])
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    with pytest.raises(StartupError, match="an embedding model"):
        read_description(tmp_path)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gemma3n", "architectures": ["Gemma3nForCausalLM"]}, "Gemma3nForCausalLM"),
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": None}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "layer type"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"head_dim": 514}, "head_dim 514"),
        ({"head_dim": 63}, "head_dim 63"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "layer_types"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, fields, named):
    with pytest.raises(StartupError) as refusal:
        read_description(write_config(tmp_path, **fields))
    assert named in str(refusal.value).replace(str(tmp_path), "")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_parse_as_clean_ones(tmp_path, encoding):
    clean = read_description(write_config(tmp_path, {"top_k": 4}, vocab_size=99))
    for path in tmp_path.iterdir():
        path.write_text(path.read_text() + "\r\n", encoding=encoding)
    assert read_description(tmp_path) == clean


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("contents", [b'{"a": ', b"", b"[]", b"\xff\x80\x80\x80"])
def test_broken_json_names_its_file(tmp_path, name, contents):
    (write_config(tmp_path) / name).write_bytes(contents)
    with pytest.raises(StartupError, match=f"/{name}"):
        read_description(tmp_path)


@pytest.mark.parametrize(("eos_ids", "tokenizer_eos"), [((), None), ([5, 7], None), ([2, 9], 2)])
def test_a_tiny_model_has_only_the_eos_ids_asked_for(tmp_path, eos_ids, tokenizer_eos):
    write_tiny_model(tmp_path, "qwen2", eos_ids=eos_ids)
    assert read_description(tmp_path).eos_ids == set(eos_ids)
    assert AutoTokenizer.from_pretrained(tmp_path).eos_token_id == tokenizer_eos
