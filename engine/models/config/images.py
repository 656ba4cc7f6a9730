"""How a text model reads an image's tokens, as its config.json gives it."""

from dataclasses import dataclass

from ...checkpoint.json_fields import JsonFields
from .family import Traits
from .rope import rope_section


@dataclass(frozen=True)
class ImageReading:
    """Where a model treats an image's tokens otherwise than text, apart from their embeddings."""

    # They attend to one another both ways.
    is_bidirectional: bool
    # Even then, layers with no sliding window look only back.
    causal_full_layers: bool
    # M-RoPE: whether each pair of columns turns by the time (0), the row (1) or the column (2).
    rope_axes: tuple[int, ...]
    # The features that a token has: its embedding, and one to add after each of the first layers.
    levels: int
    # The id whose per-layer embeddings they take, in a model that has those.
    stand_in_id: int | None


def parse_image_reading(
    whole: JsonFields, text: JsonFields, traits: Traits, pairs: int
) -> ImageReading:
    """`text` is the text model's config within the `whole`, and rope turns that many `pairs`."""
    in_windows = text.values.get("use_bidirectional_attention") == "vision"
    has_layer_inputs = text.count("hidden_size_per_layer_input", 0, least=0)
    return ImageReading(
        is_bidirectional=traits.bidirectional_images or in_windows,
        causal_full_layers=in_windows,
        rope_axes=_rope_axes(text, traits, pairs) if traits.mrope_section else (),
        levels=1 + (_deepstack_layers(whole) if traits.deepstack else 0),
        stand_in_id=text.count("pad_token_id", 0, least=0) if has_layer_inputs else None,
    )


def _rope_axes(text: JsonFields, traits: Traits, pairs: int) -> tuple[int, ...]:
    fields = JsonFields(text.path, rope_section(text))
    section = fields.listed("mrope_section", int) or traits.mrope_section
    if len(section) != 3 or not (traits.interleaved_mrope or sum(section) == pairs):
        raise fields.invalid("mrope_section", f"three numbers that add up to {pairs}")
    if traits.interleaved_mrope:
        return tuple(pair % 3 if pair < 3 * section[pair % 3] else 0 for pair in range(pairs))
    return tuple(axis for axis, count in enumerate(section) for _ in range(count))


def _deepstack_layers(whole: JsonFields) -> int:
    vision = {"deepstack_visual_indexes": [8, 16, 24], **whole.section("vision_config")}
    return len(JsonFields(whole.path, vision).listed("deepstack_visual_indexes", int))
