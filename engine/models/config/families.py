"""How the supported families differ, keyed by config.json's `model_type`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from prong.engine.models.config.experts import ExpertNames


@dataclass(frozen=True)
class Family:
    architecture: str
    # What transformers assumes for a field that config.json leaves out.
    defaults: Mapping[str, Any]
    # Fields that the family's code never reads: these hold, whatever config.json says.
    fixed: Mapping[str, Any]
    expert_names: ExpertNames | None = None
    other_architectures: tuple[str, ...] = ()


class Container(NamedTuple):
    """A model with a `text_config`, of which only that part is loaded."""

    architecture: str
    text_type: str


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

_MISTRAL_DEFAULTS = {
    "vocab_size": 32_000,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "eos_token_id": 2,
}

# These are our own fields; the others are transformers'.
_OWN_FIELDS: dict[str, Any] = {
    "qkv_bias": False,
    "qk_norm": False,
    "attention_sinks": False,
    "expert_bias": False,
    "clamped_gate": False,
    # Without `layer_types`, one layer in this many slides.
    "sliding_step": 1,
    "hybrid": False,
    "grouped_projections": False,
    "output_gate": False,
    "partial_rotary": False,
    "norm_offset": 0,
    "shared_expert": False,
    "activation_field": "hidden_act",
    "fused_projections": False,
    "longrope_names": (),
    "growing_queries": False,
    "branch_norms": False,
    "scaled_embedding": False,
    "overflows_float16": False,
    "rope_by_layer_type": False,
    # Full-attention layers have heads of their own, and the last layer is one.
    "global_layers": False,
    "value_norm": False,
    "layer_scalars": False,
    "experts_beside_mlp": False,
}
_GEMMA3_FIELDS = (
    "sliding_window_pattern",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)
_GEMMA4_FIELDS = (
    "attention_k_eq_v",
    "num_kv_shared_layers",
    "use_double_wide_mlp",
    "hidden_size_per_layer_input",
)
_PLAIN = _OWN_FIELDS | dict.fromkeys(_GEMMA3_FIELDS + _GEMMA4_FIELDS)
_ANY_LAYER_SLIDES = {"mlp_bias": False, "use_sliding_window": True, "max_window_layers": 0}
_EVERY_LAYER_ROUTES = {
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
    "moe_intermediate_size": None,
    "norm_topk_prob": True,
}

_HYBRID_DEFAULTS = {
    "vocab_size": 248_320,
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SPARSE_HYBRID_DEFAULTS = _HYBRID_DEFAULTS | {
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_HYBRID = _PLAIN | {
    "hybrid": True,
    "output_gate": True,
    "partial_rotary": True,
    "norm_offset": 1,
    "qk_norm": True,
    "mlp_bias": False,
    "use_sliding_window": False,
}

_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "eos_token_id": 1,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_GEMMA = {
    **_OWN_FIELDS,
    **_ANY_LAYER_SLIDES,
    "activation_field": "hidden_activation",
    "qk_norm": True,
    "branch_norms": True,
    "scaled_embedding": True,
    "overflows_float16": True,
    "rope_by_layer_type": True,
}
_GEMMA4_DEFAULTS = _GEMMA_DEFAULTS | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    },
}
_GEMMA4 = _GEMMA | {
    "global_layers": True,
    "value_norm": True,
    "layer_scalars": True,
    "sliding_window_pattern": 6,
    "query_pre_attn_scalar": 1,
    "attn_logit_softcapping": None,
    "rope_scaling": None,
}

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
        defaults=_MISTRAL_DEFAULTS,
        fixed=_PLAIN | _ANY_LAYER_SLIDES | {"attention_bias": False},
    ),
    "ministral": Family(
        "MinistralForCausalLM",
        defaults=_MISTRAL_DEFAULTS,
        fixed=_PLAIN | _ANY_LAYER_SLIDES | {"attention_bias": False},
        other_architectures=("MistralForCausalLM",),
    ),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        defaults={
            **_MISTRAL_DEFAULTS,
            "vocab_size": 131_072,
            "num_hidden_layers": 34,
            "head_dim": 128,
            "max_position_embeddings": 262_144,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16_384,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
        fixed={
            **_PLAIN,
            **_ANY_LAYER_SLIDES,
            "attention_bias": False,
            "layer_types": None,
            "growing_queries": True,
        },
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        defaults={
            **_MISTRAL_DEFAULTS,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "sliding_window": None,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        fixed={
            **_PLAIN,
            **_ANY_LAYER_SLIDES,
            **_EVERY_LAYER_ROUTES,
            "attention_bias": False,
            "layer_types": None,
        },
        expert_names=ExpertNames(
            "block_sparse_moe.gate", "block_sparse_moe.experts", ("w1", "w3", "w2")
        ),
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
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        defaults={
            **_QWEN_DEFAULTS,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_key_value_heads": 4,
            "moe_intermediate_size": 768,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
        },
        fixed={
            **_PLAIN,
            "qk_norm": True,
            "mlp_bias": False,
            "max_window_layers": 0,
            "layer_types": None,
        },
        expert_names=ExpertNames(),
    ),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", defaults=_HYBRID_DEFAULTS, fixed=_HYBRID),
    "qwen3_5_moe_text": Family(
        "Qwen3_5MoeForCausalLM",
        defaults={
            **_SPARSE_HYBRID_DEFAULTS,
            "num_hidden_layers": 40,
            "num_experts": 256,
            "num_experts_per_tok": 8,
        },
        fixed={
            **_HYBRID,
            "shared_expert": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
            "norm_topk_prob": True,
        },
        expert_names=ExpertNames(),
    ),
    "qwen3_next": Family(
        "Qwen3NextForCausalLM",
        defaults={
            **_SPARSE_HYBRID_DEFAULTS,
            "vocab_size": 151_936,
            "intermediate_size": 5632,
            "num_hidden_layers": 48,
            "num_experts": 512,
            "num_experts_per_tok": 10,
            "norm_topk_prob": True,
        },
        fixed=_HYBRID | {"shared_expert": True, "grouped_projections": True},
        expert_names=ExpertNames(),
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        defaults={
            "vocab_size": 32_064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
            "eos_token_id": 32_000,
        },
        fixed={
            **_PLAIN,
            **_ANY_LAYER_SLIDES,
            "attention_bias": False,
            "layer_types": None,
            "fused_projections": True,
            "partial_rotary": True,
            "longrope_names": ("su", "yarn"),
        },
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        defaults={
            **_GEMMA_DEFAULTS,
            "vocab_size": 262_208,
            "num_hidden_layers": 26,
            "query_pre_attn_scalar": 256,
            "sliding_window_pattern": 6,
        },
        fixed=_GEMMA | dict.fromkeys(_GEMMA4_FIELDS) | {"norm_offset": 1},
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        defaults={
            **_GEMMA4_DEFAULTS,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262_144,
        },
        fixed={
            **_GEMMA4,
            "experts_beside_mlp": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
            "norm_topk_prob": True,
        },
        expert_names=ExpertNames(router="router.proj", experts="experts", stacked="experts"),
    ),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM",
        defaults=_GEMMA4_DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262_144},
        fixed=_GEMMA4 | {"hidden_size_per_layer_input": 0},
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        defaults={
            "vocab_size": 201_088,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_hidden_layers": 36,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "attention_bias": True,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131_072,
            "rope_theta": 150_000.0,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
        },
        fixed={
            **_PLAIN,
            **_ANY_LAYER_SLIDES,
            **_EVERY_LAYER_ROUTES,
            "attention_sinks": True,
            "expert_bias": True,
            "clamped_gate": True,
            "sliding_step": 2,
        },
        expert_names=ExpertNames(router="mlp.router", interleaved=True),
    ),
}

CONTAINERS = {
    "gemma3": Container("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": Container("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": Container("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "mistral3": Container("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_5": Container("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Container("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}
