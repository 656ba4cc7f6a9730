"""Qwen3.5 and Qwen3-Next: hybrids of attention and Gated DeltaNet layers."""

from dataclasses import replace

from ..family import ExpertTraits, Family, Traits

_DENSE = {
    "vocab_size": 248_320,
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attention_bias": False,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE = _DENSE | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_NEXT = _MOE | {
    "vocab_size": 151_936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_HYBRID = Traits(hybrid=True, qk_norm=True, output_gate=True, partial_rotary=True, norm_offset=1.0)
_SEEING = replace(_HYBRID, mrope_section=(11, 11, 10), interleaved_mrope=True)
_EXPERTS = ExpertTraits(shared_expert=True)

FAMILIES = [
    Family(
        "qwen3_5_text", ("Qwen3_5ForCausalLM",), _DENSE, _SEEING,
        containers={"qwen3_5": "Qwen3_5ForConditionalGeneration"},
    ),
    Family(
        "qwen3_5_moe_text", ("Qwen3_5MoeForCausalLM",), _MOE, replace(_SEEING, experts=_EXPERTS),
        containers={"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"},
    ),
    Family(
        "qwen3_next", ("Qwen3NextForCausalLM",), _NEXT,
        replace(_HYBRID, experts=_EXPERTS, grouped_projections=True),
    ),
]  # fmt: skip
