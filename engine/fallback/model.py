"""Decides, before any weight is downloaded, whether a model can run on the paged cache."""

import copy
import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, __version__

from prong.kernels.attention_tiles import tile_rows

from ..checkpoint.json_fields import JsonFields, read_fields
from ..checkpoint.overrides import overridden
from ..config import EngineConfig
from ..errors import StartupError
from ..models.config.attention import MAX_HEAD_DIM
from ..models.config.description import ModelDescription, parse_description
from ..models.config.quantisation import read_quantisation
from .probe import AttentionLayout, UnsuitableError, probe

# With these, a config.json could choose kernels from the Hub, or weights in another file.
_IGNORED_FIELDS = ("attn_implementation", "experts_implementation", "transformers_weights")
_LAYER_TYPES = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class FallbackModel:
    """A transformers model that can run on the paged cache, before its weights are loaded."""

    name: str
    model_class: Any
    config: Any
    layout: AttentionLayout
    # A stand-in with the same cache, vocabulary and context. Its layers free no pages.
    description: ModelDescription
    parameters: int
    # The most values that one operation makes for a token.
    widest: int


def refusal(name: str, reason: object) -> StartupError:
    return StartupError(f"{name} is not supported, since it {reason}: use another model")


def failure(error: Exception) -> str:
    return f"fails in transformers ({type(error).__name__}: {' '.join(str(error).split())[:200]})"


def inspect_model(folder: Path, settings: EngineConfig) -> FallbackModel:
    """Probes a folder's model. If it is unfit, raises StartupError with its name and why."""
    stated = read_fields(folder / "config.json")
    stated = JsonFields(stated.path, overridden(stated.values, settings.hf_overrides))
    architectures = ", ".join(stated.listed("architectures", str)) or "this architecture"
    name = f"{architectures} (model_type {stated.values.get('model_type')})"
    try:
        return _inspect(name, stated, settings)
    except StartupError:
        raise
    except UnsuitableError as error:
        raise refusal(name, error) from None
    except Exception as error:
        raise refusal(name, failure(error)) from error


def _inspect(name: str, stated: JsonFields, settings: EngineConfig) -> FallbackModel:
    if read_quantisation(stated, None).rules or settings.quantization:
        raise UnsuitableError("runs in transformers' code, which Prong does not run quantised")
    model_class, config = _find_class(stated, settings)
    text = config.get_text_config()
    _check_config(text)
    with torch.device("meta"):
        model = model_class._from_config(
            copy.deepcopy(config), attn_implementation="eager", experts_implementation="eager"
        ).eval()
    _check_modules(model)
    layout = probe(model)
    body = model.get_submodule(layout.body)
    return FallbackModel(
        name, model_class, config, layout,
        description=_describe(stated, text, layout, settings),
        parameters=model.num_parameters(),
        widest=_widest(body, getattr(text, "num_experts_per_tok", None) or 8),
    )  # fmt: skip


def _find_class(stated: JsonFields, settings: EngineConfig) -> tuple[Any, Any]:
    model_type = str(stated.values.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise UnsuitableError(
            f"is unknown to transformers {__version__}, and Prong runs no code from a checkpoint"
        )
    config_class = CONFIG_MAPPING[model_type]
    values, _ = config_class.get_config_dict(stated.path.parent, local_files_only=True)
    values = overridden(values, settings.hf_overrides)
    config = config_class.from_dict(
        {name: value for name, value in values.items() if name.lstrip("_") not in _IGNORED_FIELDS}
    )
    if getattr(config, "is_encoder_decoder", False):
        raise UnsuitableError("is an encoder-decoder model")
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    names = [name.lower() for name in stated.listed("architectures", str)]
    if model_class is None or (names and model_class.__name__.lower() not in names):
        raise UnsuitableError("is not a causal language model for text alone")
    if not model_class._can_set_attn_implementation():
        raise UnsuitableError("does not use transformers' attention interface")
    return model_class, config


def _check_config(config: Any) -> None:
    if other := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsuitableError(f"has layers of type {min(other)}")
    if getattr(config, "alibi", False):
        raise UnsuitableError("uses ALiBi")
    rope = getattr(config, "rope_parameters", None) or {}
    # Dynamic rope switches too, but only past the context that a job may use.
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and (
            each.get("rope_type") == "longrope" or "long_mscale" in each
        ):
            raise UnsuitableError("switches its rope (longrope) with the length of a sequence")


def _check_modules(model: Any) -> None:
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise UnsuitableError("takes no position_ids")
    for name, module in model.get_decoder().named_modules():
        if isinstance(module, nn.Conv1d):
            raise UnsuitableError("has convolutions along the sequence")
        if "position" in name and getattr(module, "padding_idx", None) is not None:
            raise UnsuitableError("numbers its positions from its padding token")


def _describe(
    stated: JsonFields, config: Any, layout: AttentionLayout, settings: EngineConfig
) -> ModelDescription:
    """The stand-in: a Llama whose cache has the layout's shape."""
    layers = layout.layers
    heads, kv_heads, *_ = layers[0]
    # Narrower heads are padded with zeros.
    head_dim = -(-max(layer.head_dim for layer in layers) // 16) * 16
    if any(layer[:2] != (heads, kv_heads) for layer in layers):
        raise UnsuitableError("has layers with different numbers of heads")
    most_sharing = tile_rows(head_dim)
    if head_dim > MAX_HEAD_DIM or heads > most_sharing * kv_heads:
        raise UnsuitableError(
            f"has heads wider than {MAX_HEAD_DIM}, or over {most_sharing} that share their keys"
        )
    context = getattr(config, "max_position_embeddings", None) or settings.max_model_len
    if not context:
        raise StartupError(f"{stated.path} has no max_position_embeddings: set MAX_MODEL_LEN")
    window = getattr(config, "sliding_window", None)
    if window and not hasattr(config, "layer_types") and not any(each.window for each in layers):
        # transformers' cache slides and its mask does not, so past here it has no one answer.
        context = min(context, window)
    stand_in = {
        "model_type": "llama",
        "vocab_size": layout.vocab_size,
        # transformers allocates these activations itself. At any narrower width, Triton would
        # specialise a kernel that the image does not hold.
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": len(layers),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "eos_token_id": stated.values.get("eos_token_id", getattr(config, "eos_token_id", None)),
        "dtype": stated.values.get("dtype") or stated.values.get("torch_dtype"),
    }
    description = parse_description(JsonFields(stated.path, stand_in), settings)
    return replace(description, family=stated.values["model_type"])


def _widest(body: nn.Module, experts_a_token: int) -> int:
    return max(
        max(weight.shape[-2:]) * (experts_a_token if weight.ndim == 3 else 1)
        for module in body.modules()
        if not isinstance(module, nn.Embedding)
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1
    )
