"""The text models of Qwen2.5-VL, Qwen3-VL and Qwen3-VL-MoE: Qwen2 and Qwen3, with M-RoPE."""

from dataclasses import replace
from typing import Any

from ..family import ExpertTraits, Family, Traits

_QWEN2_5 = {
    "vocab_size": 152_064,
    "hidden_size": 8192,
    "intermediate_size": 29_568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "eos_token_id": 151_645,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 80,
    "layer_types": None,
}
_EVERY_QWEN3 = {
    "vocab_size": 151_936,
    "max_position_embeddings": 128_000,
    "rope_theta": 500_000.0,
    "attention_bias": False,
}
_DENSE = _EVERY_QWEN3 | {"intermediate_size": 22_016, "num_key_value_heads": 32, "head_dim": 128}
_MOE = _EVERY_QWEN3 | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "num_local_experts": 60,
    "num_experts_per_tok": 4,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_QWEN2_5_TRAITS = Traits(qkv_bias=True, mrope_section=(16, 24, 24))
_QWEN3 = Traits(qk_norm=True, mrope_section=(24, 20, 20), interleaved_mrope=True, deepstack=True)


def _inside(container: str, name: str, defaults: dict[str, Any], traits: Traits) -> Family:
    """These are published only with their towers."""
    architecture = f"{name}ForConditionalGeneration"
    containers = {container: architecture}
    return Family(f"{container}_text", (architecture,), defaults, traits, containers=containers)


FAMILIES = [
    _inside("qwen2_5_vl", "Qwen2_5_VL", _QWEN2_5, _QWEN2_5_TRAITS),
    _inside("qwen3_vl", "Qwen3VL", _DENSE, _QWEN3),
    _inside("qwen3_vl_moe", "Qwen3VLMoe", _MOE, replace(_QWEN3, experts=ExpertTraits())),
]
