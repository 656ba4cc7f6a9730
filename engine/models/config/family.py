"""What a family's file declares: its config's defaults, and how its layers differ from Llama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...checkpoint.json_fields import JsonFields

_COMMON_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}
# Fields that only some families' code reads. Where a family has no default for one, this holds.
_OPTIONAL_FIELDS = {
    "use_sliding_window": True,
    "norm_topk_prob": True,
    **dict.fromkeys((
        "attention_bias", "mlp_bias", "layer_types", "sliding_window", "max_window_layers",
        "sliding_window_pattern", "decoder_sparse_step", "mlp_only_layers", "moe_intermediate_size",
        "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping",
        "use_bidirectional_attention", "attention_k_eq_v", "num_kv_shared_layers",
        "use_double_wide_mlp", "hidden_size_per_layer_input", "attention_multiplier",
        "embedding_multiplier", "residual_multiplier", "logits_scaling",
    )),
}  # fmt: skip


@dataclass(frozen=True)
class MlpNames:
    """What a checkpoint calls an MLP, and the modules in it."""

    module: str = "mlp"
    # One name where the checkpoint has stacked the two.
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"


@dataclass(frozen=True)
class ExpertTraits:
    """How a family's mixtures of experts are stored, and how they compute."""

    router: str = "mlp.gate"
    # Each expert is a numbered module in this one.
    names: MlpNames = MlpNames("mlp.experts")
    # The module in which transformers stacks them in memory, and saves them if told to.
    stacked: str = "mlp.experts"
    # Instead, one tensor holds all experts, inputs first, with gate and up columns alternating.
    interleaved: bool = False
    # The router and the experts alike.
    biased: bool = False
    clamped_gate: bool = False
    # Every token also goes through one more expert, behind a gate of its own.
    shared_expert: bool = False
    # The layer keeps its MLP, and the router, the experts and that MLP have norms of their own.
    beside_mlp: bool = False


@dataclass(frozen=True)
class Traits:
    """What a family's code does and its config.json does not say. The defaults are Llama's."""

    qkv_bias: bool = False
    # One name where the checkpoint has stacked the three.
    qkv_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    qk_norm: bool = False
    # Values are normalised too, with no scale.
    value_norm: bool = False
    # Each head has a learnt score that takes a share of the softmax and adds no value.
    attention_sinks: bool = False
    # Each query head is followed by a gate on its output.
    output_gate: bool = False
    # `attn_logit_softcapping` bounds the scores.
    capped_scores: bool = False
    # Full-attention layers have heads of their own, and the last layer is one.
    global_layers: bool = False

    partial_rotary: bool = False
    rope_by_layer_type: bool = False
    # Rope types that mean LongRoPE in this family.
    longrope_names: tuple[str, ...] = ()
    # Queries grow with the logarithm of their position.
    growing_queries: bool = False

    # M-RoPE: how many pairs of columns turn by an image token's time, row and column, if the
    # config does not say.
    mrope_section: tuple[int, ...] = ()
    # The three take turns, and do not each have a run of pairs.
    interleaved_mrope: bool = False
    # The first layers each add more features to an image's tokens.
    deepstack: bool = False
    # An image's tokens attend to one another both ways, in every layer.
    bidirectional_images: bool = False

    # Some layers have a Gated DeltaNet in place of attention.
    hybrid: bool = False
    # Its projections' rows go key head by key head, and not kind by kind.
    grouped_projections: bool = False

    activation_field: str = "hidden_act"
    mlp_names: MlpNames = MlpNames()
    experts: ExpertTraits | None = None

    # Added to the stored scales of the norms, except those inside recurrent layers.
    norm_offset: float = 0.0
    # What attention and the MLP return is normalised before it is added.
    branch_norms: bool = False
    # Embeddings are multiplied by the root of their width.
    scaled_embedding: bool = False
    # Each layer ends by multiplying the hidden state by a number of its own.
    layer_scalars: bool = False
    overflows_float16: bool = False


@dataclass(frozen=True)
class Family:
    """The models of one `model_type`."""

    model_type: str
    # What config.json may list as `architectures`, the usual name first.
    architectures: tuple[str, ...]
    # What transformers assumes for a field that config.json leaves out.
    defaults: Mapping[str, Any]
    traits: Traits = Traits()
    # Fields that hold whatever config.json says. It may raise UnknownFamilyError, to leave a
    # model to the fallback.
    overrides: Callable[[JsonFields], Mapping[str, Any]] = lambda config: {}
    # The architectures, by `model_type`, that hold this one as their `text_config`.
    containers: Mapping[str, str] = field(default_factory=dict)

    def complete(self, stated: JsonFields) -> JsonFields:
        """config.json as the family's code in transformers reads it."""
        unread = {
            name: each for name, each in _OPTIONAL_FIELDS.items() if name not in self.defaults
        }
        config = stated.updated({**_COMMON_DEFAULTS, **self.defaults, **stated.values, **unread})
        return config.updated(self.overrides(config))
