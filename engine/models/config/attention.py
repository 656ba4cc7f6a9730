"""Each layer's window, and the heads of each kind of layer, as config.json gives them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...checkpoint.json_fields import JsonFields
from ...errors import StartupError
from .family import Traits
from .recurrent import LAYER_TYPE
from .rope import Rope, for_layer_type, parse_rope, rotary_dim

MAX_HEAD_DIM = 512
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class HeadShape:
    """The heads of one kind of attention layer, full or sliding."""

    kv_heads: int
    head_dim: int
    # How many of a head's columns rope turns.
    rotary_dim: int
    rope: Rope
    # Values come from the keys' projection.
    keys_are_values: bool


def parse_windows(config: JsonFields, traits: Traits) -> tuple[int, ...]:
    """Each layer's window, or 0 if it has none."""
    layers = config.count("num_hidden_layers")
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    window = config.count("sliding_window") if slides or traits.rope_by_layer_type else 0
    by_type = {_FULL: 0, LAYER_TYPE: 0} if traits.hybrid else {_FULL: 0, _SLIDING: window}
    if config.has("layer_types"):
        layer_types = config.listed("layer_types", str)
        if len(layer_types) != layers:
            raise config.invalid("layer_types", f"a list of {layers} names")
        if unknown := set(layer_types) - by_type.keys():
            raise StartupError(
                f"layer type {min(unknown)!r} is not supported: "
                f"use a model with {' or '.join(by_type)}"
            )
        windows = [by_type[name] for name in layer_types]
    elif config.has("sliding_window_pattern"):
        pattern = config.count("sliding_window_pattern")
        windows = [window if (layer + 1) % pattern else 0 for layer in range(layers)]
    else:
        first = config.count("max_window_layers", 0, least=0)
        windows = [window if layer >= first else 0 for layer in range(layers)]
    return (*windows[:-1], 0) if traits.global_layers else tuple(windows)


def shared_cache_layers(config: JsonFields, windows: tuple[int, ...]) -> int:
    shared = config.count("num_kv_shared_layers", 0, least=0)
    if shared and set(windows[:-shared]) != set(windows):
        raise config.invalid("num_kv_shared_layers", "few enough to leave a layer of each type")
    return shared


def parse_head_shape(
    config: JsonFields, traits: Traits, windows: tuple[int, ...], slides: bool
) -> HeadShape:
    if traits.global_layers:
        config = config.updated(_own_fields(config, windows, slides))
    if traits.rope_by_layer_type:
        config = for_layer_type(config, _SLIDING if slides else _FULL, slides)
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_dim = config.count("head_dim", config.count("hidden_size") // heads)
    if head_dim > MAX_HEAD_DIM or head_dim % 2:
        raise StartupError(
            f"head_dim {head_dim} is not supported: it must be even and at most {MAX_HEAD_DIM}"
        )
    turning = rotary_dim(config, traits, head_dim)
    keys_are_values = config.flag("attention_k_eq_v") and not slides
    rope = parse_rope(config, traits, turning)
    return HeadShape(kv_heads, head_dim, turning, rope, keys_are_values)


def _own_fields(config: JsonFields, windows: tuple[int, ...], slides: bool) -> Mapping[str, Any]:
    """What a kind of layer overrides. Gemma 4's checkpoints name the global layers' fields, and
    transformers saves them layer by layer."""
    if "per_layer_config" not in config.values:
        own = {"head_dim": config.count("global_head_dim")}
        if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return {} if slides else own
    listed = config.section("per_layer_config")
    by_layer = JsonFields(config.path, {key.lstrip("0") or "0": listed[key] for key in listed})
    layers = [layer for layer, window in enumerate(windows) if bool(window) == slides]
    first, *others = [by_layer.section(str(layer)) for layer in layers] or [{}]
    if first.keys() - {"head_dim", "num_key_value_heads"} or any(each != first for each in others):
        raise StartupError(
            "per_layer_config is not supported unless it gives all layers of a type one head_dim "
            "and num_key_value_heads, and nothing else"
        )
    return first
