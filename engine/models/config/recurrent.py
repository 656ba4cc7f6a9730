"""A hybrid's Gated DeltaNet layers as its config.json gives them, with no tensors."""

from dataclasses import dataclass

from ...checkpoint.json_fields import JsonFields
from .family import Traits

LAYER_TYPE = "linear_attention"
_HEAD_DIMS = (16, 32, 64, 128)


@dataclass(frozen=True)
class RecurrentConfig:
    """The shape of a model's recurrent layers."""

    # The other layers have attention.
    layers: frozenset[int]
    key_heads: int
    value_heads: int
    head_dim: int

    @property
    def mixed_heads(self) -> int:
        """How many heads the convolution mixes: queries, keys and values."""
        return 2 * self.key_heads + self.value_heads


def parse_recurrent(config: JsonFields, traits: Traits) -> RecurrentConfig | None:
    if not traits.hybrid:
        return None
    if config.has("layer_types"):
        types = config.listed("layer_types", str)
        layers = {index for index, name in enumerate(types) if name == LAYER_TYPE}
    else:
        step, count = config.count("full_attention_interval"), config.count("num_hidden_layers")
        layers = {index for index in range(count) if (index + 1) % step}
    if not layers:
        return None
    key_heads, head_dim = config.count("linear_num_key_heads"), config.count("linear_key_head_dim")
    value_heads = config.count("linear_num_value_heads")
    if value_heads % key_heads:
        raise config.invalid("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
    if head_dim not in _HEAD_DIMS:
        raise config.invalid("linear_key_head_dim", f"one of {_HEAD_DIMS}")
    if config.count("linear_value_head_dim") != head_dim:
        raise config.invalid("linear_value_head_dim", f"{head_dim}, as the keys' is")
    if config.count("linear_conv_kernel_dim") != 4:
        raise config.invalid("linear_conv_kernel_dim", "4")
    return RecurrentConfig(frozenset(layers), key_heads, value_heads, head_dim)
