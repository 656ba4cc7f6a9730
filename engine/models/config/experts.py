"""A model's mixture of experts as its config.json gives it, with no tensors."""

import math
from dataclasses import dataclass

from ...checkpoint.json_fields import JsonFields
from .family import ExpertTraits

MOST_EXPERTS = 1024


@dataclass(frozen=True)
class ExpertConfig:
    """The shape of a model's mixtures of experts."""

    count: int
    # How many of them a token goes through.
    chosen: int
    intermediate_size: int
    # The other layers are dense.
    layers: frozenset[int]
    # The chosen experts' shares add up to 1.
    renormalise: bool
    # The activation's slope, limit and shift.
    gate: tuple[float, float, float]
    traits: ExpertTraits
    # The width of an expert that every token goes through, behind a gate of its own; 0 is none.
    shared_size: int


def parse_experts(config: JsonFields, traits: ExpertTraits | None) -> ExpertConfig | None:
    if traits is None or (traits.beside_mlp and not config.flag("enable_moe_block")):
        return None
    # Qwen's checkpoints use the first name, and transformers writes the second.
    field = "num_experts" if config.has("num_experts") else "num_local_experts"
    chosen_field = "top_k_experts" if traits.beside_mlp else "num_experts_per_tok"
    count, chosen = config.count(field, least=0), config.count(chosen_field)
    step, dense = config.count("decoder_sparse_step", 1), config.listed("mlp_only_layers", int)
    layers = frozenset(range(step - 1, config.count("num_hidden_layers"), step)) - set(dense)
    if not count or not layers:
        return None
    if count > MOST_EXPERTS:
        raise config.invalid(field, f"at most {MOST_EXPERTS}")
    if chosen > count:
        raise config.invalid(chosen_field, f"at most the {count} experts")
    gate = (1.0, math.inf, 0.0)
    if traits.clamped_gate:
        gate = (float(config.number("swiglu_alpha")), float(config.positive("swiglu_limit")), 1.0)
    shared = "shared_expert_intermediate_size"
    return ExpertConfig(
        count=count,
        chosen=chosen,
        intermediate_size=config.count("moe_intermediate_size", config.count("intermediate_size")),
        layers=layers,
        renormalise=config.flag("norm_topk_prob"),
        gate=gate,
        traits=traits,
        shared_size=config.count(shared) if traits.shared_expert else 0,
    )
