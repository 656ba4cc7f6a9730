"""Granite's dense models: Llama with four multipliers."""

from typing import Any

from ....checkpoint.json_fields import JsonFields
from ....errors import UnknownFamilyError
from ..family import Family, MlpNames, Traits
from . import llama

_GRANITE = llama.DEFAULTS | {
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
_GRANITE4 = _GRANITE | {"layer_types": None, "num_local_experts": 8}
_SHARED_MLP = Traits(mlp_names=MlpNames("shared_mlp", ("input_linear",), "output_linear"))


def _as_dense(config: JsonFields) -> dict[str, Any]:
    """Granite 4.0's dense models are hybrids with no Mamba layers, and only a shared expert."""
    if (
        set(config.listed("layer_types", str)) not in ({"attention"}, {"full_attention"})
        or config.count("num_local_experts", 0, least=0)
        or config.values.get("position_embedding_type") != "rope"
    ):
        raise UnknownFamilyError("this Granite has Mamba layers, experts or no rope")
    width = config.count("shared_intermediate_size", 1024)
    return {"intermediate_size": width, "layer_types": None, "mlp_bias": False}


FAMILIES = [
    Family("granite", ("GraniteForCausalLM",), _GRANITE),
    Family("granitemoehybrid", ("GraniteMoeHybridForCausalLM",), _GRANITE4, _SHARED_MLP, _as_dense),
]
