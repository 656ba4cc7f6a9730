"""Reads SPECULATIVE_CONFIG, and describes its drafter from configs alone, with no torch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from ..checkpoint.hub import fetch_metadata, fetch_tokenizer, fetch_weights
from ..checkpoint.json_fields import JsonFields, read_fields
from ..config import EngineConfig
from ..errors import StartupError, UnknownFamilyError
from ..models.config.description import ModelDescription, parse_description, read_description
from .eagle_config import EagleConfig, is_eagle3, parse_eagle

log = logging.getLogger(__name__)

SETTING = "SPECULATIVE_CONFIG"
# The device keeps 16 drawn tokens of a row: two drafts, and the token between them.
MOST_DRAFTED = 7
_MTP_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_ON_THE_HOST = ("ngram", "ngram_gpu", "suffix")


class DraftLength(NamedTuple):
    """How long drafts may be, and whether they are shortened where that is faster."""

    longest: int
    is_adaptive: bool


@dataclass(frozen=True)
class FoundDrafter:
    """A drafter that matches its model. `config` names the checkpoint that has its weights."""

    kind: Literal["model", "eagle3", "mtp"]
    config: EngineConfig
    # Of its own layers.
    description: ModelDescription
    length: DraftLength
    eagle: EagleConfig | None = None
    # Nobody asked for it, so it is left out if it cannot be had, or costs context.
    is_optional: bool = False

    def weight_files(self) -> list[Path]:
        with blamed_on_setting():
            return fetch_weights(self.config)


@contextmanager
def blamed_on_setting() -> Iterator[None]:
    """Makes errors about a drafter's files name its setting, and not the model's."""
    try:
        yield
    except StartupError as error:
        problem = (
            str(error).replace("MODEL_NAME", "its model").replace("MODEL_REVISION", "its revision")
        )
        raise StartupError(f"{SETTING}: {problem}") from error


def find_drafter(
    folder: Path, config: EngineConfig, model: ModelDescription
) -> FoundDrafter | None:
    """None where only n-grams draft. `folder` has the model's config. Raises StartupError."""
    asked = JsonFields(Path(SETTING), config.speculative_config)
    method, name, revision = (_text(asked, each) for each in ("method", "model", "revision"))
    longest = min(asked.count("num_speculative_tokens", MOST_DRAFTED, least=0), MOST_DRAFTED)
    length = DraftLength(longest, asked.flag("adaptive", True))
    if not (config.speculation and longest) or (method or name) in _ON_THE_HOST:
        return None
    if (method or "").endswith("mtp") or not (method or name):
        return _find_mtp(folder, config, model, length, is_optional=method is None)
    if method not in (None, "eagle3", "draft_model"):
        return _without(f"Prong has no {method} drafter")
    if name is None:
        raise StartupError(f"{SETTING}: the method {method} needs a model")
    own = EngineConfig(
        name, revision, hf_token=config.hf_token, model_caches=config.model_caches,
        download_dir=config.download_dir, kv_cache_dtype=config.kv_cache_dtype,
    )  # fmt: skip
    with blamed_on_setting():
        stated = read_fields(fetch_metadata(own) / "config.json")
        if is_eagle3(stated) or method == "eagle3":
            layer, eagle = parse_eagle(stated, model)
            return FoundDrafter("eagle3", own, parse_description(layer, own), length, eagle)
        try:
            description = read_description(stated.path.parent, own)
        except UnknownFamilyError:
            return _without(f"{name} is not of a family that can draft")
        _check_vocabulary(config, own, model, description)
    if description.recurrent:
        return _without(f"{name} has recurrent layers, which a drafter cannot have")
    return FoundDrafter("model", own, description, length)


def _text(fields: JsonFields, name: str) -> str | None:
    if not isinstance(value := fields.values.get(name), str | None):
        raise fields.invalid(name, "a string")
    return value or None


def _without(reason: str) -> FoundDrafter | None:
    # Answers are the same without it, so this need not end the start.
    log.warning("%s has no effect, since %s; only n-grams will draft", SETTING, reason)
    return None


def _find_mtp(
    folder: Path,
    config: EngineConfig,
    model: ModelDescription,
    length: DraftLength,
    is_optional: bool,
) -> FoundDrafter | None:
    whole = read_fields(folder / "config.json")
    text = whole.updated(whole.section("text_config"))
    # Qwen3-Next's config does not speak of its head.
    heads = text.count("mtp_num_hidden_layers", int(model.family == "qwen3_next"), least=0)
    if not (heads and model.family in _MTP_FAMILIES) or text.flag("mtp_use_dedicated_embeddings"):
        if is_optional:
            return None
        raise StartupError(
            f"{SETTING}: {config.model} has no MTP head that Prong can run; unset it"
        )
    return FoundDrafter("mtp", config, mtp_layer(model), length, is_optional=is_optional)


def mtp_layer(model: ModelDescription) -> ModelDescription:
    """An MTP head's one layer, which is like the model's attention layers."""
    experts = model.experts and replace(model.experts, layers=frozenset({0}))
    return replace(model, layers=1, windows=(0,), recurrent=None, experts=experts)


def _check_vocabulary(
    config: EngineConfig, own: EngineConfig, model: ModelDescription, drafter: ModelDescription
) -> None:
    """Sizes may differ by their padding, and tokenizers by their added tokens."""
    paths = [fetch_tokenizer(each) / "tokenizer.json" for each in (config, own)]
    if all(path.exists() for path in paths):
        ours, theirs = (read_fields(path).section("model").get("vocab") for path in paths)
        is_same = ours == theirs
    else:
        is_same = model.vocab_size == drafter.vocab_size
    if not is_same:
        raise StartupError(
            f"{own.model} has another vocabulary than {config.model}: use a smaller model of the "
            "same family"
        )
