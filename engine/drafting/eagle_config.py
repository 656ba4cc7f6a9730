"""An EAGLE-3 head's config.json, as the speculators package or EAGLE's authors write it."""

from dataclasses import dataclass

from ..checkpoint.json_fields import JsonFields
from ..errors import StartupError
from ..models.config.description import ModelDescription

_LAYER_TYPES = ("llama", "qwen3")
_TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class EagleConfig:
    """What an EAGLE-3 head has beside its one layer."""

    # It reads the hidden states that enter these layers of the model.
    taps: tuple[int, ...]
    draft_vocab_size: int
    # Norms on each tap, or on all of them together.
    fc_norm: bool
    norm_before_fc: bool
    # The residual stream starts from the normalised feature.
    norm_before_residual: bool
    # A pass gives the next its normalised output.
    norm_output: bool


def is_eagle3(stated: JsonFields) -> bool:
    names = [*stated.listed("architectures", str), str(stated.values.get("speculators_model_type"))]
    return any("eagle3" in name.lower() for name in names) or stated.has("draft_vocab_size")


def parse_eagle(stated: JsonFields, model: ModelDescription) -> tuple[JsonFields, EagleConfig]:
    """The config of its layer, and the rest. Raises StartupError if it is not for `model`."""
    if not is_eagle3(stated) or stated.values.get("speculators_model_type") not in (None, "eagle3"):
        raise StartupError(f"{stated.path} does not describe an EAGLE-3 head")
    layer = JsonFields(stated.path, stated.section("transformer_layer_config") or stated.values)
    layer = layer.updated({"architectures": None})
    if layer.values.get("model_type") not in _LAYER_TYPES:
        raise layer.invalid("model_type", " or ".join(_LAYER_TYPES))
    if layer.count("num_hidden_layers") != 1:
        raise layer.invalid("num_hidden_layers", "1")
    own = stated.updated(stated.section("eagle_config"))
    taps = own.listed(_TAPS, int) or [2, model.layers // 2, model.layers - 3]
    hidden = own.count("target_hidden_size", layer.count("hidden_size"))
    for name, theirs, ours in (
        ("a hidden size", hidden, model.hidden_size),
        ("a vocabulary", layer.count("vocab_size"), model.vocab_size),
    ):
        if theirs != ours:
            raise _mismatch(f"is for {name} of {theirs}, and the model has {ours}")
    if not all(0 <= tap <= model.layers for tap in taps):
        raise _mismatch(f"reads layers {taps}, and the model has {model.layers}")
    return layer, EagleConfig(
        tuple(taps),
        own.count("draft_vocab_size", model.vocab_size),
        *map(own.flag, ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")),
    )


def _mismatch(problem: str) -> StartupError:
    return StartupError(f"this EAGLE-3 head {problem}: use a head that was trained for the model")
