"""Configs with the shapes and the spellings of published models. LongRoPE's factors are made up."""

_GEMMA4 = {
    "model_type": "gemma4_text",
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "full_attention": {
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
            "rope_type": "proportional",
        },
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    },
}
_LARGE_GEMMA4 = _GEMMA4 | {
    "attention_k_eq_v": True,
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}


def _shape(layers, hidden, inner, heads, kv_heads):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def _longrope(pairs):
    return {
        "max_position_embeddings": 131_072,
        "original_max_position_embeddings": 4096,
        "sliding_window": 262_144,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0] * pairs,
            "long_factor": [1 + pair / 2 for pair in range(pairs)],
        },
    }


PUBLISHED = {
    "gemma-3-1b": {
        "model_type": "gemma3_text",
        **_shape(26, 1152, 6912, 4, 1),
        "attn_logit_softcapping": None,
        "max_position_embeddings": 32_768,
        "rope_local_base_freq": 10_000,
        "rope_scaling": None,
        "rope_theta": 1_000_000,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
    },
    "gemma-3-27b": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "eos_token_id": [1, 106],
        "text_config": {
            "model_type": "gemma3_text",
            **_shape(62, 5376, 21_504, 32, 16),
            "head_dim": 128,
            "query_pre_attn_scalar": 168,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024,
        },
    },
    "gemma-4-E2B": {
        "model_type": "gemma4",
        "text_config": {
            **_GEMMA4,
            **_shape(35, 1536, 6144, 8, 1),
            "hidden_size_per_layer_input": 256,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
            "num_global_key_value_heads": None,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
        },
    },
    "gemma-4-26B-A4B": {
        "model_type": "gemma4",
        "text_config": {
            **_LARGE_GEMMA4,
            **_shape(30, 2816, 2112, 16, 8),
            "num_global_key_value_heads": 2,
            "enable_moe_block": True,
            "moe_intermediate_size": 704,
            "num_experts": 128,
            "top_k_experts": 8,
        },
    },
    "gemma-4-31B": {
        "model_type": "gemma4",
        "text_config": {
            **_LARGE_GEMMA4,
            **_shape(60, 5376, 21_504, 32, 16),
            "num_global_key_value_heads": 4,
        },
    },
    "Phi-3-mini-128k": {"model_type": "phi3", **_longrope(48)},
    "Phi-4-mini": {
        "model_type": "phi3",
        **_shape(32, 3072, 8192, 24, 8),
        **_longrope(48),
        "partial_rotary_factor": 0.75,
        "tie_word_embeddings": True,
        "vocab_size": 200_064,
    },
    "Ministral-8B": {
        "model_type": "ministral",
        "architectures": ["MistralForCausalLM"],
        **_shape(36, 4096, 12_288, 32, 8),
        "head_dim": 128,
        "layer_types": (["full_attention"] + ["sliding_attention"] * 3) * 9,
        "max_position_embeddings": 32_768,
        "rope_theta": 1e8,
        "sliding_window": 32_768,
    },
    "Ministral-3-3B": {
        "model_type": "mistral3",
        "quantization_config": {
            "activation_scheme": "static",
            "modules_to_not_convert": [
                "model.vision_tower",
                "model.multi_modal_projector",
                "lm_head",
            ],
            "quant_method": "fp8",
            "weight_block_size": None,
        },
        "text_config": {
            "model_type": "ministral3",
            **_shape(26, 3072, 9216, 32, 8),
            "tie_word_embeddings": True,
        },
    },
}
