"""Gemma 3 and Gemma 4."""

from dataclasses import replace

from ..family import ExpertTraits, Family, MlpNames, Traits

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attention_bias": False,
    "hidden_activation": "gelu_pytorch_tanh",
    "eos_token_id": 1,
    "tie_word_embeddings": True,
    "layer_types": None,
    "sliding_window": 4096,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": None,
}
_ROPES = {"max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
_GEMMA3 = DEFAULTS | _ROPES | {
    "vocab_size": 262_208,
    "query_pre_attn_scalar": 256,
    "sliding_window_pattern": 6,
    "attn_logit_softcapping": None,
}  # fmt: skip
_EVERY_GEMMA4 = DEFAULTS | _ROPES | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    },
}  # fmt: skip
_GEMMA4 = _EVERY_GEMMA4 | {
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "moe_intermediate_size": None,
}
_UNIFIED = _EVERY_GEMMA4 | {
    "sliding_window": 1024,
    "max_position_embeddings": 262_144,
    "use_bidirectional_attention": "vision",
}
_GEMMA4_FIXED = {"sliding_window_pattern": 6, "query_pre_attn_scalar": 1, "rope_scaling": None}

TRAITS = Traits(
    activation_field="hidden_activation",
    branch_norms=True,
    scaled_embedding=True,
    overflows_float16=True,
)
_LATER = replace(TRAITS, qk_norm=True, rope_by_layer_type=True)
_GEMMA3_TRAITS = replace(_LATER, norm_offset=1.0, bidirectional_images=True)
_GEMMA4_TRAITS = replace(_LATER, global_layers=True, value_norm=True, layer_scalars=True)
_EXPERTS = ExpertTraits("router.proj", MlpNames("experts"), stacked="experts", beside_mlp=True)

FAMILIES = [
    Family(
        "gemma3_text", ("Gemma3ForCausalLM",), _GEMMA3, _GEMMA3_TRAITS,
        containers={"gemma3": "Gemma3ForConditionalGeneration"},
    ),
    Family(
        "gemma4_text", ("Gemma4ForCausalLM",), _GEMMA4, replace(_GEMMA4_TRAITS, experts=_EXPERTS),
        overrides=lambda config: _GEMMA4_FIXED,
        containers={"gemma4": "Gemma4ForConditionalGeneration"},
    ),
    Family(
        "gemma4_unified_text", ("Gemma4UnifiedForCausalLM",), _UNIFIED, _GEMMA4_TRAITS,
        overrides=lambda config: _GEMMA4_FIXED,
        containers={"gemma4_unified": "Gemma4UnifiedForConditionalGeneration"},
    ),
]  # fmt: skip
