"""What a checkpoint calls each of a layer's weights, and how many rows each has."""

from prong.engine.models.config.description import ModelDescription
from prong.engine.models.config.recurrent import RecurrentConfig
from prong.engine.models.weights.matrices import Parts
from prong.engine.models.weights.recurrent import recurrent_modules

# Fields whose tensor is no module's `weight`.
BARE_NAMES = {
    "sinks": "self_attn.sinks",
    "scalar": "layer_scalar",
    "router_norm": "router.scale",
    "expert_scales": "router.per_expert_scale",
}


def layer_name(index: int) -> str:
    return f"model.layers.{index}"


def is_routed(model: ModelDescription, index: int) -> bool:
    return model.experts is not None and index in model.experts.layers


def has_shared_expert(model: ModelDescription, index: int) -> bool:
    return is_routed(model, index) and bool(model.experts and model.experts.shared_size)


def inner_size(model: ModelDescription, index: int) -> int:
    """Of the MLP that all of a layer's tokens go through."""
    if model.experts and is_routed(model, index) and not model.experts.beside_mlp:
        return model.experts.shared_size
    return model.intermediate_size * (2 if model.doubled_mlp and model.shares_cache(index) else 1)


def recurrent_shape(model: ModelDescription, index: int) -> RecurrentConfig | None:
    shape = model.recurrent
    return shape if shape and index in shape.layers else None


def _attention_modules(model: ModelDescription, index: int) -> dict[str, Parts]:
    shape = model.head_shape(model.windows[index])
    size = shape.head_dim
    qkv = {"self_attn.q_proj": model.heads * size * (1 + model.output_gate)}
    norms = {"q_norm": {"self_attn.q_norm": size}}
    if not model.shares_cache(index):
        names = "k" if shape.keys_are_values else "kv"
        qkv |= {f"self_attn.{name}_proj": shape.kv_heads * size for name in names}
        norms["k_norm"] = {"self_attn.k_norm": size}
    if model.fused_projections:
        qkv = {"self_attn.qkv_proj": sum(qkv.values())}
    return {"qkv": qkv, **norms, "output": {"self_attn.o_proj": model.hidden_size}}


def layer_modules(model: ModelDescription, index: int) -> dict[str, Parts]:
    """The checkpoint's modules behind each of a layer's fields."""
    hidden, inner = model.hidden_size, inner_size(model, index)
    shape = recurrent_shape(model, index)
    mlp = "mlp.shared_expert" if has_shared_expert(model, index) else "mlp"
    gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
    before_mlp = "pre_feedforward" if model.branch_norms else "post_attention"
    fields = {
        "attention_norm": {"input_layernorm": hidden},
        **(recurrent_modules(shape, hidden) if shape else _attention_modules(model, index)),
        "output_norm": {"post_attention_layernorm": hidden},
        "mlp_norm": {f"{before_mlp}_layernorm": hidden},
        "gate_up": {f"{mlp}.gate_up_proj": 2 * inner} if model.fused_projections else gate_up,
        "down": {f"{mlp}.down_proj": hidden},
        "shared_gate": {"mlp.shared_expert_gate": 1},
        "down_norm": {"post_feedforward_layernorm": hidden},
        "dense_norm": {"post_feedforward_layernorm_1": hidden},
        "experts_norm": {"pre_feedforward_layernorm_2": hidden},
        "routed_norm": {"post_feedforward_layernorm_2": hidden},
        "input_gate": {"per_layer_input_gate": model.layer_input_size},
        "input_projection": {"per_layer_projection": hidden},
        "input_norm": {"post_per_layer_input_norm": hidden},
    }
    return {
        field: {f"{layer_name(index)}.{module}": rows for module, rows in parts.items()}
        for field, parts in fields.items()
    }
