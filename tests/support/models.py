"""Tiny random models of every family, and transformers' own as the oracle."""

import copy
import json
from functools import cache
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TOKENIZERS = {
    "byte_level": write_byte_level_tokenizer,
    "sentencepiece": write_sentencepiece_tokenizer,
}

TINY_CONFIG = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}

_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_SPARSE_HYBRID = _HYBRID | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}

# The kinds of layer differ in their window, rope and, in Gemma 4, heads.
_GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 20,
    "tie_word_embeddings": True,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 5.0}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GRANITE = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}

# The original contexts are short, so that the scaling shows within a few dozen positions.
FAMILIES = {
    "llama": {"family": "llama"},
    "llama_bias": {"family": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3_rope": {
        "family": "llama",
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 50_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "yarn_rope": {
        "family": "llama",
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10_000.0,
            "factor": 8.0,
            "original_max_position_embeddings": 256,
        },
    },
    "linear_rope": {
        "family": "llama",
        "max_position_embeddings": 512,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 4.0},
    },
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True},
    "qwen2_sliding": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "qwen3": {"family": "qwen3", "head_dim": 32},
    "mistral": {"family": "mistral", "sliding_window": 24},
    "ministral": {
        "family": "ministral",
        "sliding_window": 24,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "ministral3": {
        "family": "ministral3",
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 64.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "phi3": {"family": "phi3", "pad_token_id": None, "sliding_window": 31},
    "phi4_mini": {
        "family": "phi3",
        "pad_token_id": None,
        "original_max_position_embeddings": 48,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10_000.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1, 1, 1.1, 1.2, 1.5, 2],
            "long_factor": [1, 1.5, 3, 9, 20, 40],
        },
    },
    "granite": {"family": "granite", **_GRANITE, "attention_bias": True, "mlp_bias": True},
    "granite4": {
        "family": "granitemoehybrid",
        **_GRANITE,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "shared_intermediate_size": 96,
    },
    # Caps that are low enough to bend most scores and logits.
    "gemma2": {
        "family": "gemma2",
        "sliding_window": 20,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 10,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 5.0,
    },
    "gemma3": {
        "family": "gemma3_text",
        **_GEMMA,
        "query_pre_attn_scalar": 10,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    # As E2B is: embeddings for each layer, and last layers that share a cache.
    "gemma4": {
        "family": "gemma4_text",
        **_GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": _GEMMA["layer_types"] + _GEMMA["layer_types"][1:],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 512,
    },
    "gemma4_moe": {
        "family": "gemma4_text",
        **_GEMMA4,
        **_KEYS_AS_VALUES,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4_unified": {"family": "gemma4_unified_text", **_GEMMA4, **_KEYS_AS_VALUES},
    "mixtral": {"family": "mixtral", "num_local_experts": 4},
    # Only the second layer has experts.
    "qwen3_moe": {
        "family": "qwen3_moe",
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "mlp_only_layers": [0],
    },
    "qwen3_5": {"family": "qwen3_5_text", **_HYBRID},
    "qwen3_5_moe": {"family": "qwen3_5_moe_text", **_SPARSE_HYBRID},
    "qwen3_next": {
        "family": "qwen3_next",
        **_SPARSE_HYBRID,
        "mlp_only_layers": [0],
        "attention_bias": True,
    },
    "gpt_oss": {
        "family": "gpt_oss",
        "num_local_experts": 6,
        "sliding_window": 20,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150_000.0,
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 64,
        },
    },
}
HYBRIDS = [name for name, fields in FAMILIES.items() if "linear_num_key_heads" in fields]
GEMMAS = [name for name in FAMILIES if name.startswith("gemma")]


def write_tiny_model(
    folder, family="llama", *, tokenizer="byte_level", eos_ids=None, seed=0, **config_overrides
):
    """Saves a random float32 model with its tokenizer, and returns the folder.

    `tokenizer` is a key of TOKENIZERS, or a function that writes one into a folder. `eos_ids`
    defaults to the tokenizer's EOS. Otherwise they are the model's only EOS ids: the tokenizer
    keeps its own only if it is among them.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    TOKENIZERS.get(tokenizer, tokenizer)(folder)
    eos_ids = _settle_eos(folder, eos_ids)
    settings = {
        **TINY_CONFIG,
        "bos_token_id": None,
        "eos_token_id": eos_ids[0] if len(eos_ids) == 1 else eos_ids or None,
        **copy.deepcopy(config_overrides),
    }
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **settings), dtype=torch.float32
        )
    randomise(model, seed)
    model.save_pretrained(folder)
    return folder


def reference_model(folder, dtype=torch.float32):
    """Shared between tests: do not change it."""
    return _load(str(folder), dtype)


@cache
def _load(name, dtype):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if model.config.model_type == "gemma2":
        # SDPA would leave its soft cap out.
        model.set_attn_implementation("eager")
    return model.eval().requires_grad_(False)


def _settle_eos(folder, eos_ids):
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    own = [token["id"] for token in added if token["content"] == settings.get("eos_token")]
    if eos_ids is None:
        return own
    if not set(own) <= set(eos_ids):
        # A template that prints the EOS would otherwise print nothing.
        if template := settings.get("chat_template"):
            settings["chat_template"] = template.replace("eos_token", repr(settings["eos_token"]))
        path.write_text(json.dumps(settings | {"eos_token": None}))
    return list(eos_ids)


@torch.no_grad()
def randomise(model, seed):
    """Layers keep their input's scale and outweigh the embedding, so that the context matters."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            # Nothing else scales its scores.
            parameter.copy_((1 + 0.2 * noise) / len(noise) ** 0.5)
        elif "norm" in name or name.endswith("scale"):
            # Some families store a scale less one, and start it at zero.
            parameter.copy_(parameter.mean().round() + 0.2 * noise)
        elif name.endswith("A_log"):
            # From heads that forget in a few tokens to ones that remember hundreds.
            parameter.copy_(torch.linspace(-6, -1, len(noise)))
        elif name.endswith("bias"):
            parameter.copy_(0.2 * noise)
        elif name.endswith("sinks"):
            parameter.copy_(2 + noise)
        elif model.config.model_type == "gpt_oss" and name.endswith("experts.gate_up_proj"):
            # Large enough to meet the clamps.
            parameter.copy_(4 * noise / parameter.shape[1] ** 0.5)
        else:
            # A gain of 2 gives logits a standard deviation of about 2.
            gain = 2 if "embed_tokens" in name or "lm_head" in name else 1
            parameter.copy_(noise * gain / parameter.shape[-1] ** 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
    if model.config.tie_word_embeddings:
        # Otherwise each token would predict itself.
        norm = getattr(model.model, "language_model", model.model).norm
        norm.weight[::2] *= -1
        if model.config.model_type in ("gemma2", "gemma3_text", "gemma3"):
            norm.weight[::2] -= 2
