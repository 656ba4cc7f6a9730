"""What a model is, read from its config files with neither torch nor transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError, UnknownFamilyError
from prong.engine.models.expert_settings import Experts, parse_experts
from prong.engine.models.families import COMMON_DEFAULTS, CONTAINERS, FAMILIES, Family
from prong.engine.models.json_fields import JsonFields, read_fields
from prong.engine.models.quantisation import Quantisation, read_quantisation
from prong.engine.models.recurrent_settings import LAYER_TYPE, Recurrent, parse_recurrent
from prong.engine.models.rope_settings import Rope, parse_rope, rotary_dim, scaled_context
from prong.engine.models.text_model import text_fields

MAX_HEAD_DIM = 256
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelDescription:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    # A head's leading columns, which rope turns.
    rotary_dim: int
    norm_eps: float
    # Added to the stored scales of the norms, except those inside recurrent layers.
    norm_offset: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    # Each head has a learnt score that takes a share of the softmax and adds no value.
    attention_sinks: bool
    # Each query head is followed by a gate on its output.
    output_gate: bool
    experts: Experts | None
    recurrent: Recurrent | None
    tied_embeddings: bool
    # One a layer: how many positions a token sees, its own included; 0 is all of them.
    windows: tuple[int, ...]
    max_context: int
    rope: Rope
    # "float32" where config.json does not say.
    checkpoint_dtype: str
    eos_ids: frozenset[int]
    sampling_defaults: Mapping[str, float] = field(hash=False)
    quantisation: Quantisation
    fp8_cache: bool

    @property
    def window(self) -> int:
        return max(self.windows)

    def cached_layers(self, slides: bool) -> int:
        """How many layers of that kind keep keys and values."""
        recurrent = self.recurrent.layers if self.recurrent else ()
        return sum(
            bool(window) == slides and index not in recurrent
            for index, window in enumerate(self.windows)
        )


def describe(folder: Path, settings: EngineConfig | None = None) -> ModelDescription:
    """Raises StartupError for a model that the decoder would not compute correctly."""
    stated = read_fields(folder / "config.json")
    return describe_fields(stated, settings or EngineConfig(str(folder)))


def describe_fields(stated: JsonFields, settings: EngineConfig) -> ModelDescription:
    if container := CONTAINERS.get(str(stated.values.get("model_type"))):
        _check_architecture(
            stated, container.architecture, FAMILIES[container.text_type].architecture
        )
        stated = text_fields(stated, container.text_type)
    family = _find_family(stated)
    config = JsonFields(
        stated.path, {**COMMON_DEFAULTS, **family.defaults, **stated.values, **family.fixed}
    )
    _refuse_unsupported(config)
    path = stated.path.with_name("generation_config.json")
    generation = read_fields(path) if path.exists() else JsonFields(path, {})

    heads, kv_heads, head_dim = _head_shape(config)
    rope = parse_rope(config)
    vocab_size = config.count("vocab_size")
    # The family's usual EOS id is only a guess, so one in generation_config.json replaces it.
    eos_sources = (stated if generation.has("eos_token_id") else config, generation)
    return ModelDescription(
        family=config.values["model_type"],
        vocab_size=vocab_size,
        hidden_size=config.count("hidden_size"),
        intermediate_size=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rotary_dim=rotary_dim(config, head_dim),
        norm_eps=config.number("rms_norm_eps"),
        norm_offset=float(config.number("norm_offset")),
        qkv_bias=config.flag("qkv_bias") or config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        qk_norm=config.flag("qk_norm"),
        attention_sinks=config.flag("attention_sinks"),
        output_gate=config.flag("output_gate"),
        experts=parse_experts(config, family.expert_names),
        recurrent=parse_recurrent(config),
        tied_embeddings=config.flag("tie_word_embeddings"),
        windows=_windows(config),
        max_context=scaled_context(rope, config.count("max_position_embeddings")),
        rope=rope,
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
            name: generation.number(name) for name in SAMPLING_FIELDS if generation.has(name)
        },
        quantisation=read_quantisation(config, settings.quantization),
        fp8_cache=settings.kv_cache_dtype == "fp8",
    )


def _unsupported(config: JsonFields) -> str:
    architectures = ", ".join(config.listed("architectures", str)) or "this architecture"
    supported = [each.architecture for known in (FAMILIES, CONTAINERS) for each in known.values()]
    return (
        f"{architectures} (model_type {config.values.get('model_type')}) "
        f"is not supported: use a model that is one of {', '.join(supported)}"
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
    _check_architecture(config, family.architecture)
    return family


def _refuse_unsupported(config: JsonFields) -> None:
    activation = config.values["hidden_act"]
    if activation not in ("silu", "swish"):
        raise StartupError(f"hidden_act {activation!r} is not supported: use a model with silu")
    if not config.flag("is_causal", True):
        raise StartupError("is_causal false is not supported: use a causal language model")


def _head_shape(config: JsonFields) -> tuple[int, int, int]:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_dim = config.count("head_dim", config.count("hidden_size") // heads)
    if head_dim > MAX_HEAD_DIM or head_dim % 2:
        raise StartupError(
            f"head_dim {head_dim} is not supported: it must be even and at most {MAX_HEAD_DIM}"
        )
    return heads, kv_heads, head_dim


def _windows(config: JsonFields) -> tuple[int, ...]:
    layers = config.count("num_hidden_layers")
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    window = config.count("sliding_window") if slides else 0
    if not config.has("layer_types"):
        first = config.count("max_window_layers", 0, least=0)
        sliding = range(first, layers, config.count("sliding_step", 1))
        return tuple(window if layer in sliding else 0 for layer in range(layers))

    layer_types = config.listed("layer_types", str)
    if len(layer_types) != layers:
        raise config.invalid("layer_types", f"a list of {layers} names")
    by_type = {"full_attention": 0, "sliding_attention": window}
    if config.flag("hybrid"):
        by_type = {"full_attention": 0, LAYER_TYPE: 0}
    if unknown := set(layer_types) - by_type.keys():
        raise StartupError(
            f"layer type {min(unknown)!r} is not supported: use a model with {' or '.join(by_type)}"
        )
    return tuple(by_type[name] for name in layer_types)
