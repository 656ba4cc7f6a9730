"""A model's rotary embedding as its config.json gives it, with no tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...checkpoint.json_fields import JsonFields
from ...errors import StartupError
from .family import Traits

ROPE_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True)
class Rope:
    """A rotary embedding's frequencies, and how they are stretched for a longer context."""

    kind: str
    theta: float
    # How many times slower the stretched frequencies turn.
    factor: float = 1.0
    # llama3 and YaRN judge a frequency by its turns over the original context: up to
    # `slow_turns` it is stretched, from `fast_turns` it is kept, and between them blended.
    original_context: int = 0
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    # YaRN widens the blend to whole dimensions.
    truncate: bool = True
    attention_factor: float = 1.0
    # LongRoPE's factor for each frequency: in a sequence within the original context, and past it.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    # Queries are multiplied by 1 + query_growth * log(1 + position // original_context).
    query_growth: float = 0.0

    @property
    def short_context(self) -> int:
        """The longest sequence that takes LongRoPE's short factors. 0 for any other rope."""
        return self.original_context if self.long_factors else 0


def rope_section(config: JsonFields) -> Mapping[str, Any]:
    return config.section("rope_scaling") or config.section("rope_parameters")


def _kind(config: JsonFields, traits: Traits) -> str:
    section = rope_section(config)
    kind = section.get("rope_type", section.get("type", "default"))
    if kind in traits.longrope_names:
        return "longrope"
    if kind == "mrope" and traits.mrope_section:
        return "default"
    if kind not in ROPE_KINDS:
        raise StartupError(
            f"rope type {kind!r} is not supported: use a model with one of {', '.join(ROPE_KINDS)}"
        )
    return str(kind)


def for_layer_type(config: JsonFields, layer_type: str, slides: bool) -> JsonFields:
    """The config of a model with that type's rope alone. In transformers 4's spelling,
    `rope_scaling` and `rope_theta` are the full-attention layers'."""
    section = JsonFields(config.path, config.section("rope_parameters")).section(layer_type)
    own = {
        "rope_parameters": section if slides else {**section, **config.section("rope_scaling")},
        "rope_scaling": None,
        "rope_theta": config.values["rope_local_base_freq" if slides else "rope_theta"],
    }
    return config.updated(own)


def rotary_dim(config: JsonFields, traits: Traits, head_dim: int) -> int:
    """How many of a head's columns turn."""
    fields = config.updated(rope_section(config))
    share = fields.number("partial_rotary_factor", 1)
    if share != 1 and not traits.partial_rotary and _kind(config, traits) != "proportional":
        raise StartupError("partial_rotary_factor is not supported: use a model without it")
    columns = int(head_dim * share)
    if not 0 < columns <= head_dim or columns % 2:
        raise fields.invalid("partial_rotary_factor", f"an even number of the {head_dim} columns")
    return columns


def parse_rope(config: JsonFields, traits: Traits, columns: int) -> Rope:
    """Reads transformers 4's `rope_theta` and `rope_scaling`, or 5's `rope_parameters`.
    `columns` is how many of a head's turn."""
    section = rope_section(config)
    if any(isinstance(value, dict) for value in section.values()):
        raise StartupError("rope settings that differ by layer type are not supported")
    fields = config.updated(section)
    # For this one field, transformers lets the top level outrank the section.
    name = "original_max_position_embeddings"
    context = config.count("max_position_embeddings")
    original = config.count(name, fields.count(name, context))
    rope = _scaled_rope(_kind(config, traits), fields, context, original)
    if rope.kind == "longrope":
        short, long = (
            _factors(fields, f"{each}_factor", columns // 2) for each in ("short", "long")
        )
        return replace(rope, original_context=original, short_factors=short, long_factors=long)
    if traits.growing_queries:
        growth = float(fields.number("llama_4_scaling_beta", 0))
        return replace(rope, original_context=original, query_growth=growth)
    return rope


def _factors(fields: JsonFields, name: str, count: int) -> tuple[float, ...]:
    factors = fields.values.get(name)
    if not isinstance(factors, list) or len(factors) != count:
        raise fields.invalid(name, f"a list of {count} numbers")
    return tuple(JsonFields(fields.path, {name: each}).positive(name) for each in factors)


def _scaled_rope(kind: str, fields: JsonFields, context: int, original: int) -> Rope:
    theta = fields.positive("rope_theta")
    if kind == "default":
        return Rope(kind, theta)
    if kind in ("linear", "proportional"):
        return Rope(kind, theta, fields.positive("factor", None if kind == "linear" else 1))
    if kind == "llama3":
        slow, fast = fields.positive("low_freq_factor"), fields.positive("high_freq_factor")
        return Rope(kind, theta, fields.positive("factor"), original, slow, fast)

    factor = fields.positive("factor", context / original)
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
        return Rope(kind, theta, attention_factor=fields.positive("attention_factor", usual))
    return Rope(
        kind,
        theta,
        factor,
        original,
        slow_turns=fields.positive("beta_slow", 1),
        fast_turns=fields.positive("beta_fast", 32),
        truncate=fields.flag("truncate", True),
        attention_factor=fields.positive("attention_factor", _yarn_attention(fields, factor)),
    )


def scaled_context(rope: Rope, max_position_embeddings: int) -> int:
    """The context that a stretched rope allows, by vLLM's rule. Llama 3's configs state it."""
    if rope.kind == "yarn":
        return int(rope.original_context * rope.factor)
    if rope.kind == "linear":
        return int(max_position_embeddings * rope.factor)
    return max_position_embeddings


def _yarn_attention(fields: JsonFields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    mscale, mscale_all_dim = fields.number("mscale", 0), fields.number("mscale_all_dim", 0)
    if mscale and mscale_all_dim:
        return (1 + growth * mscale) / (1 + growth * mscale_all_dim)
    return 1 + growth
