"""Llama, from which the other families' traits depart."""

from ..family import Family

DEFAULTS = {
    "vocab_size": 32_000,
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
    "attention_bias": False,
    "mlp_bias": False,
}
_WITH_VISION = {
    "idefics3": "Idefics3ForConditionalGeneration",
    "smolvlm": "SmolVLMForConditionalGeneration",
}

FAMILIES = [Family("llama", ("LlamaForCausalLM",), DEFAULTS, containers=_WITH_VISION)]
