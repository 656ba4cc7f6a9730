"""How the supported families differ, keyed by config.json's `model_type`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    architecture: str
    # What transformers assumes for a field that config.json leaves out.
    defaults: Mapping[str, Any]
    # Fields that the family's code never reads: these hold, whatever config.json says.
    fixed: Mapping[str, Any]


COMMON_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "sliding_window": 4096,
}

_QWEN_DEFAULTS = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "max_window_layers": 28,
}

# `qkv_bias` and `qk_norm` are our own fields; the others are transformers'.
_PLAIN = {"qkv_bias": False, "qk_norm": False}

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        defaults={
            "vocab_size": 32_000,
            "intermediate_size": 11_008,
            "max_position_embeddings": 2048,
            "eos_token_id": 2,
        },
        fixed=_PLAIN | {"use_sliding_window": False, "layer_types": None},
    ),
    "mistral": Family(
        "MistralForCausalLM",
        defaults={
            "vocab_size": 32_000,
            "intermediate_size": 14_336,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "eos_token_id": 2,
        },
        fixed={
            **_PLAIN,
            "attention_bias": False,
            "mlp_bias": False,
            "use_sliding_window": True,
            "max_window_layers": 0,
        },
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        defaults=_QWEN_DEFAULTS,
        fixed=_PLAIN | {"qkv_bias": True, "attention_bias": False, "mlp_bias": False},
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        fixed=_PLAIN | {"qk_norm": True, "mlp_bias": False},
    ),
}
