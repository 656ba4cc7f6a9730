"""What a model is, read from its config files with neither torch nor transformers."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...checkpoint.json_fields import JsonFields, read_fields
from ...checkpoint.overrides import misplaced, overridden
from ...checkpoint.text_model import text_fields
from ...config import EngineConfig
from ...errors import StartupError, UnknownFamilyError
from .attention import HeadShape, parse_head_shape, parse_windows, shared_cache_layers
from .experts import ExpertConfig, parse_experts
from .families import CONTAINERS, FAMILIES
from .family import Family, Traits
from .images import ImageReading, parse_image_reading
from .quantisation import Quantisation, read_quantisation
from .recurrent import RecurrentConfig, parse_recurrent
from .rope import scaled_context

log = logging.getLogger(__name__)

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelDescription:
    """A model's shape and traits, with the operator's formats. Its layers are built from this."""

    family: str
    traits: Traits
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    full_heads: HeadShape
    sliding_heads: HeadShape
    # Multiplies attention's scores; None is 1 / sqrt(head_dim).
    score_scale: float | None
    # That many last layers read the keys and values of the last earlier one of their kind.
    shared_cache_layers: int
    # Those layers' MLPs are twice as wide.
    doubled_mlp: bool
    # "silu", or "gelu" in its tanh form.
    activation: str
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    # The width of the embedding that each layer has of its own; 0 is none.
    layer_input_size: int
    # These multiply the embeddings, what a dense part adds with no norm, and the logits.
    embedding_multiplier: float
    residual_multiplier: float
    logit_multiplier: float
    # Attention's scores, and logits, become cap * tanh(x / cap); 0 leaves them.
    score_cap: float
    logit_cap: float
    experts: ExpertConfig | None
    recurrent: RecurrentConfig | None
    tied_embeddings: bool
    # One a layer: how many positions a token sees, its own included; 0 is all of them.
    windows: tuple[int, ...]
    max_context: int
    # "float32" where config.json does not say.
    checkpoint_dtype: str
    eos_ids: frozenset[int]
    sampling_defaults: Mapping[str, float] = field(hash=False)
    # generation_config.json's cap on every job's output, if it has one.
    max_new_tokens: int | None
    quantisation: Quantisation
    fp8_cache: bool
    images: ImageReading

    @property
    def window(self) -> int:
        return max(self.windows)

    @property
    def head_shapes(self) -> dict[int, HeadShape]:
        """The heads of each kind of layer that it has, by window."""
        return {window: self.head_shape(window) for window in set(self.windows)}

    def head_shape(self, window: int) -> HeadShape:
        return self.sliding_heads if window else self.full_heads

    def shares_cache(self, layer: int) -> bool:
        return layer >= self.layers - self.shared_cache_layers


def read_description(folder: Path, settings: EngineConfig | None = None) -> ModelDescription:
    """Describes a folder's model. Raises StartupError if the decoder would compute it wrongly."""
    settings = settings or EngineConfig(str(folder))
    stated, changes = read_fields(folder / "config.json"), settings.hf_overrides
    _refuse_embedding_model(folder)
    if changes:
        log.info("HF_OVERRIDES changes config.json: %s", ", ".join(changes))
    if names := misplaced(stated.values, changes):
        log.warning("In HF_OVERRIDES, %s has no effect outside text_config", ", ".join(names))
    return parse_description(JsonFields(stated.path, overridden(stated.values, changes)), settings)


def parse_description(stated: JsonFields, settings: EngineConfig) -> ModelDescription:
    """Describes a config.json. Raises UnknownFamilyError for a model that no family takes."""
    model_type, whole = str(stated.values.get("model_type")), stated
    if text := CONTAINERS.get(model_type):
        _check_architecture(stated, text.containers[model_type], *text.architectures)
        stated = text_fields(stated, text.model_type)
    family = _find_family(stated)
    config, traits = family.complete(stated), family.traits
    _refuse_unsupported(config, traits)
    path = stated.path.with_name("generation_config.json")
    generation = read_fields(path) if path.exists() else JsonFields(path, {})
    defaults = generation if settings.generation_config == "auto" else JsonFields(path, {})
    defaults = defaults.updated(settings.override_generation_config)

    windows = parse_windows(config, traits)
    full_heads = parse_head_shape(config, traits, windows, slides=False)
    positions = config.count("max_position_embeddings")
    # Gemma's configs already state the stretched length.
    if not traits.rope_by_layer_type:
        positions = scaled_context(full_heads.rope, positions)
    vocab_size = config.count("vocab_size")
    # The family's usual EOS id is only a guess, so one in generation_config.json replaces it.
    eos_sources = (stated if generation.has("eos_token_id") else config, generation)
    return ModelDescription(
        family=family.model_type,
        traits=traits,
        vocab_size=vocab_size,
        hidden_size=config.count("hidden_size"),
        intermediate_size=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers"),
        heads=config.count("num_attention_heads"),
        full_heads=full_heads,
        sliding_heads=parse_head_shape(config, traits, windows, slides=True),
        score_scale=_score_scale(config),
        shared_cache_layers=shared_cache_layers(config, windows),
        doubled_mlp=config.flag("use_double_wide_mlp"),
        activation=_activation(config, traits.activation_field),
        norm_eps=config.number("rms_norm_eps"),
        attention_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        layer_input_size=_layer_input_size(config),
        embedding_multiplier=float(config.number("embedding_multiplier", 1)),
        residual_multiplier=float(config.number("residual_multiplier", 1)),
        logit_multiplier=1 / config.positive("logits_scaling", 1),
        score_cap=_cap(config, "attn_logit_softcapping"),
        logit_cap=_cap(config, "final_logit_softcapping"),
        experts=parse_experts(config, traits.experts),
        recurrent=parse_recurrent(config, traits),
        tied_embeddings=config.flag("tie_word_embeddings"),
        windows=windows,
        max_context=positions,
        checkpoint_dtype=str(
            config.values.get("dtype") or config.values.get("torch_dtype") or "float32"
        ),
        eos_ids=frozenset(
            token_id
            for source in eos_sources
            for token_id in source.listed("eos_token_id", int)
            if 0 <= token_id < vocab_size
        ),
        sampling_defaults={
            name: defaults.number(name) for name in SAMPLING_FIELDS if defaults.has(name)
        },
        max_new_tokens=defaults.count("max_new_tokens") if defaults.has("max_new_tokens") else None,
        quantisation=read_quantisation(config, settings.quantization),
        fp8_cache=settings.kv_cache_dtype == "fp8",
        images=parse_image_reading(whole, config, traits, full_heads.rotary_dim // 2),
    )


def _unsupported(config: JsonFields) -> str:
    architectures = ", ".join(config.listed("architectures", str)) or "this architecture"
    supported = [family.architectures[0] for family in FAMILIES.values()]
    supported += [family.containers[name] for name, family in CONTAINERS.items()]
    return (
        f"{architectures} (model_type {config.values.get('model_type')}) "
        f"is not supported: use a model that is one of {', '.join(dict.fromkeys(supported))}"
    )


def _check_architecture(config: JsonFields, *allowed: str) -> None:
    # Early Llama checkpoints spell it LLaMAForCausalLM.
    names = {name.lower() for name in config.listed("architectures", str)}
    if names and names.isdisjoint(map(str.lower, allowed)):
        raise StartupError(_unsupported(config))


def _find_family(config: JsonFields) -> Family:
    family = FAMILIES.get(str(config.values.get("model_type")))
    if family is None:
        raise UnknownFamilyError(_unsupported(config))
    _check_architecture(config, *family.architectures)
    return family


def _score_scale(config: JsonFields) -> float | None:
    if config.has("query_pre_attn_scalar"):
        return config.positive("query_pre_attn_scalar") ** -0.5
    return config.positive("attention_multiplier") if config.has("attention_multiplier") else None


def _cap(config: JsonFields, field: str) -> float:
    return float(config.positive(field)) if config.has(field) else 0.0


def _activation(config: JsonFields, field: str) -> str:
    name = config.values[field]
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise StartupError(
            f"{field} {name!r} is not supported: use a model with one of {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def _refuse_embedding_model(folder: Path) -> None:
    """Knows one by sentence-transformers' modules, since its config may be a generator's."""
    modules = folder / "modules.json"
    if modules.exists() and b"Pooling" in modules.read_bytes():
        raise StartupError(
            "this is an embedding model (its modules.json lists a Pooling module), and Prong only "
            "generates text: set MODEL_NAME to a generative model"
        )


def _refuse_unsupported(config: JsonFields, traits: Traits) -> None:
    if not config.flag("is_causal", True):
        raise StartupError("is_causal false is not supported: use a causal language model")
    if config.values.get("use_bidirectional_attention") in (True, "all"):
        raise StartupError("use_bidirectional_attention is not supported: use a causal model")
    if config.has("attn_logit_softcapping") and not traits.capped_scores:
        raise StartupError("attn_logit_softcapping is not supported: use a model without it")


def _layer_input_size(config: JsonFields) -> int:
    size, ids = config.count("hidden_size_per_layer_input", 0, least=0), config.count("vocab_size")
    if size and config.count("vocab_size_per_layer_input") != ids:
        raise config.invalid("vocab_size_per_layer_input", f"the vocab_size of {ids}")
    return size
