"""Phi-3 and Phi-4."""

from ..family import Family, MlpNames, Traits

_DEFAULTS = {
    "vocab_size": 32_064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "eos_token_id": 32_000,
}
_TRAITS = Traits(
    qkv_names=("qkv_proj",),
    mlp_names=MlpNames(gate_up=("gate_up_proj",)),
    partial_rotary=True,
    longrope_names=("su", "yarn"),
)

FAMILIES = [Family("phi3", ("Phi3ForCausalLM",), _DEFAULTS, _TRAITS)]
