"""Qwen2, Qwen3 and Qwen3-MoE."""

from ..family import ExpertTraits, Family, Traits

_DEFAULTS = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_QWEN2 = _DEFAULTS | {"max_window_layers": 28, "layer_types": None}
_QWEN3 = _QWEN2 | {"head_dim": 128, "attention_bias": False}
_MOE = _DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "attention_bias": False,
    "moe_intermediate_size": 768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}

FAMILIES = [
    Family("qwen2", ("Qwen2ForCausalLM",), _QWEN2, Traits(qkv_bias=True)),
    Family("qwen3", ("Qwen3ForCausalLM",), _QWEN3, Traits(qk_norm=True)),
    Family(
        "qwen3_moe", ("Qwen3MoeForCausalLM",), _MOE, Traits(qk_norm=True, experts=ExpertTraits())
    ),
]
