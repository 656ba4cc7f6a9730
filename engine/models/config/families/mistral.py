"""Mistral, Ministral and Mixtral."""

from ..family import ExpertTraits, Family, MlpNames, Traits

_DEFAULTS = {
    "vocab_size": 32_000,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "eos_token_id": 2,
}
_MISTRAL = _DEFAULTS | {"sliding_window": 4096, "layer_types": None}
_LATER = _DEFAULTS | {"rms_norm_eps": 1e-5, "sliding_window": None}
_MINISTRAL3 = _LATER | {
    "vocab_size": 131_072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
_MIXTRAL = _LATER | {"rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}
_EXPERTS = ExpertTraits(
    router="block_sparse_moe.gate", names=MlpNames("block_sparse_moe.experts", ("w1", "w3"), "w2")
)
_WITH_VISION = {"mistral3": "Mistral3ForConditionalGeneration"}

FAMILIES = [
    Family("mistral", ("MistralForCausalLM",), _MISTRAL, containers=_WITH_VISION),
    Family("ministral", ("MinistralForCausalLM", "MistralForCausalLM"), _MISTRAL),
    Family("ministral3", ("Ministral3ForCausalLM",), _MINISTRAL3, Traits(growing_queries=True)),
    Family("mixtral", ("MixtralForCausalLM",), _MIXTRAL, Traits(experts=_EXPERTS)),
]
