"""Finds adapters' files and checks their configs, with no torch."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..checkpoint import hub
from ..checkpoint.json_fields import JsonFields, read_fields
from ..config import EngineConfig
from ..errors import StartupError

MAX_RANK = 512
MERGE_IT = "merge the adapter into its model"

# The fields that are read, and those that the tensors speak for or that only shape training.
_KNOWN_FIELDS = """
    alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_dropout megatron_config megatron_core peft_type peft_version
    qalora_group_size r rank_pattern revision runtime_config target_modules task_type use_rslora
    velora_config
"""
_FEATURES = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules",
    "lora_bias": "biases",
    "target_parameters": "routed experts",
    "trainable_token_indices": "new embeddings",
}
# Other starts, such as PiSSA's, also change the base's weights.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class AdapterFiles:
    """A PEFT adapter whose config asks for nothing but LoRA."""

    # What errors call it.
    title: str
    weights: Path
    config: JsonFields

    def rank(self, module: str) -> int:
        """`module` is spelt as in the weights' file."""
        fields, name = self._field("r", "rank_pattern", module)
        if (rank := fields.count(name, 8)) > MAX_RANK:
            raise fields.invalid(name, f"a rank of at most {MAX_RANK}")
        return rank

    def scale(self, module: str) -> float:
        fields, name = self._field("lora_alpha", "alpha_pattern", module)
        rank = self.rank(module)
        return fields.number(name, 8) / (
            math.sqrt(rank) if self.config.flag("use_rslora") else rank
        )

    def _field(self, usual: str, patterns: str, module: str) -> tuple[JsonFields, str]:
        """The first pattern that matches the end of the module's name overrides the usual field."""
        overrides = self.config.section(patterns)
        try:
            matching = (each for each in overrides if re.fullmatch(rf"(.*\.)?({each})", module))
            name = next(matching, None)
        except re.error:
            raise self.config.invalid(patterns, "keyed by regular expressions") from None
        if name is None:
            return self.config, usual
        return JsonFields(self.config.path, overrides), name


@dataclass(frozen=True, eq=False)
class FoundAdapters:
    """The operator's adapters. It is false if there are none."""

    named: Mapping[str, AdapterFiles]
    # The one that MODEL_NAME names.
    own: AdapterFiles | None
    slots: int
    language_model_only: bool

    def __bool__(self) -> bool:
        return bool(self.named or self.own)


@contextmanager
def blamed_on(title: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{title}: {error}") from error


def base_config(config: EngineConfig) -> EngineConfig:
    """Where `model` is an adapter, the config that loads its base."""
    folder = hub.fetch_own_adapter(config)
    if folder is None:
        return config
    fields = read_fields(folder / hub.ADAPTER_CONFIG)
    name, revision = (fields.values.get(each) for each in ("base_model_name_or_path", "revision"))
    base = replace(config, model=str(name), revision=str(revision) if revision else None)
    try:
        if not name:
            raise fields.invalid("base_model_name_or_path", "a model")
        hub.fetch_metadata(base)
    except StartupError as error:
        raise StartupError(
            f"{config.model} is an adapter, and its base cannot be read ({error}): set MODEL_NAME "
            "to the base, and list the adapter in LORA_MODULES"
        ) from error
    if config.tokenizer:
        return base
    if hub.offers_tokenizer(folder):
        commit = config.tokenizer_revision or folder.name
        return replace(base, tokenizer=config.model, tokenizer_revision=commit)
    if not config.chat_template and (template := folder / hub.CHAT_TEMPLATE).is_file():
        return replace(base, chat_template=template.read_text("utf-8-sig", "replace"))
    return base


def find_adapters(config: EngineConfig) -> FoundAdapters:
    """Takes the operator's own config. Raises StartupError."""
    named, own = {}, None
    if folder := hub.fetch_own_adapter(config):
        with blamed_on(title := f"the adapter {config.model}"):
            own = _read(title, folder)
    for name, place in config.lora_modules.items():
        with blamed_on(title := f"the adapter {name}"):
            named[name] = _read(title, hub.fetch_adapter(config, place))
    return FoundAdapters(named, own, config.max_loras, config.language_model_only)


def _read(title: str, folder: Path) -> AdapterFiles:
    fields = read_fields(folder / hub.ADAPTER_CONFIG)
    if fields.values.get("peft_type") != "LORA":
        raise fields.invalid("peft_type", "LORA")
    start = fields.values.get("init_lora_weights", True)
    if start and str(start).lower() not in _PLAIN_STARTS:
        raise StartupError(
            f"init_lora_weights {start!r} also changes the base's weights: save it as plain LoRA, "
            f"with PEFT's path_initial_model_for_weight_conversion, or {MERGE_IT}"
        )
    # A start's settings outlive its conversion to plain LoRA.
    known = {
        *_KNOWN_FIELDS.split(),
        "loftq_config",
        "corda_config",
        "astra_config",
        "lora_ga_config",
    }
    if asked := [name for name, value in fields.values.items() if value and name not in known]:
        names = (f"{name} ({_FEATURES[name]})" if name in _FEATURES else name for name in asked)
        raise StartupError(f"it sets {', '.join(names)}, which Prong cannot apply: {MERGE_IT}")
    return AdapterFiles(title, folder / hub.ADAPTER_WEIGHTS, fields)
