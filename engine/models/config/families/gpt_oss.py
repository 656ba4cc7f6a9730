"""gpt-oss."""

from ..family import ExpertTraits, Family, Traits

_DEFAULTS = {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "layer_types": None,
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
}
_FIXED = {"sliding_window_pattern": 2}
_EXPERTS = ExpertTraits(router="mlp.router", interleaved=True, biased=True, clamped_gate=True)
_TRAITS = Traits(attention_sinks=True, experts=_EXPERTS)

FAMILIES = [Family("gpt_oss", ("GptOssForCausalLM",), _DEFAULTS, _TRAITS, lambda config: _FIXED)]
