"""Gets a model's files: from its folder, else from a cache, else from the Hugging Face Hub."""

import glob
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.models.hub_cache import cached_snapshots
from prong.engine.models.json_fields import read_fields

logger = logging.getLogger(__name__)

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_TOKENIZER_SETTINGS = (
    _CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# Any one of these is a whole vocabulary; the first is the quickest to load.
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",))


@dataclass(frozen=True)
class _Source:
    config: EngineConfig
    name: str
    revision: str | None
    # The settings that an error tells the operator to change.
    name_setting: str = "MODEL_NAME"
    revision_setting: str = "MODEL_REVISION"

    def pinned_to(self, snapshot: Path) -> "_Source":
        """Keeps later downloads to one commit, even if the branch moves meanwhile."""
        return replace(self, revision=snapshot.name)


def fetch_metadata(config: EngineConfig) -> Path:
    """A folder with config.json, and generation_config.json if the model has one."""
    folder = _model_folder(_Source(config, config.model, config.revision))
    if not (folder / _CONFIG).is_file():
        raise StartupError(
            f"{config.model} has no {_CONFIG}: set MODEL_NAME to a model in transformers' format"
        )
    return folder


def fetch_tokenizer(config: EngineConfig) -> Path:
    """Unless the operator names another, the tokenizer of the very commit that is served."""
    name = config.tokenizer or config.model
    if name == config.model and not config.tokenizer_revision:
        model = _Source(config, name, config.revision)
        source = model.pinned_to(_model_folder(model))
    else:
        revision = config.tokenizer_revision
        source = _Source(config, name, revision, "TOKENIZER_NAME", "TOKENIZER_REVISION")
    folder = _on_disk(source, _has_tokenizer) or _download_tokenizer(source)
    if not _has_vocabulary(folder):
        raise StartupError(
            f"{source.name} has no tokenizer.json: set TOKENIZER_NAME to a model that has one"
        )
    return folder


def fetch_weights(config: EngineConfig) -> list[Path]:
    source = _Source(config, config.model, config.revision)
    folder = _on_disk(source, _has_model) or _download_weights(source)
    names = _weight_names(folder)
    if not names:
        raise StartupError(
            f"{source.name} has neither {_WEIGHTS} nor {_WEIGHTS_INDEX}: "
            "set MODEL_NAME to a model saved as safetensors"
        )
    for name in names:
        if not (folder / name).is_file():
            raise StartupError(f"{source.name} lacks {name}, which its {_WEIGHTS_INDEX} names")
    return [folder / name for name in names]


def weights_on_disk(config: EngineConfig) -> list[Path]:
    """Downloads nothing, and is empty if the weights have yet to come."""
    folder = _on_disk(_Source(config, config.model, config.revision), _has_model)
    return [folder / name for name in _weight_names(folder)] if folder else []


def _model_folder(source: _Source) -> Path:
    return _on_disk(source, _has_model) or _download_metadata(source)


def _on_disk(source: _Source, is_complete: Callable[[Path], bool]) -> Path | None:
    folder = os.path.expanduser(source.name)
    if os.path.isdir(folder):
        return Path(folder)
    if source.name.startswith(("/", ".", "~")):
        raise StartupError(f"{source.name} is not a folder: check {source.name_setting}")
    snapshots = cached_snapshots(source.config, source.name, source.revision)
    return next(filter(is_complete, snapshots), None)


def _has_files(folder: Path, names: Sequence[str]) -> bool:
    return all((folder / name).is_file() for name in names)


def _has_model(folder: Path) -> bool:
    """Configs count only beside their weights, so that the two never come from two commits."""
    names = _weight_names(folder)
    return bool(names) and _has_files(folder, [_CONFIG, *names])


def _has_vocabulary(folder: Path) -> bool:
    return any(_has_files(folder, names) for names in _VOCABULARIES)


def _has_tokenizer(folder: Path) -> bool:
    return _has_vocabulary(folder) and _has_files(folder, ["tokenizer_config.json"])


def _weight_names(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).is_file():
        return [_WEIGHTS]
    if (folder / _WEIGHTS_INDEX).is_file():
        weight_map = read_fields(folder / _WEIGHTS_INDEX).section("weight_map")
        return sorted(set(map(str, weight_map.values())))
    return []


def _download_metadata(source: _Source) -> Path:
    return _download(source, [_CONFIG, "generation_config.json", "quantize_config.json"])


def _download_tokenizer(source: _Source) -> Path:
    # Optional files go first: a snapshot that has the vocabulary is taken to be complete.
    folder = _download(source, _TOKENIZER_SETTINGS)
    for names in _VOCABULARIES:
        if not _has_vocabulary(folder):
            _download(source.pinned_to(folder), names)
    return folder


def _download_weights(source: _Source) -> Path:
    folder = _download_metadata(source)
    logger.info("Downloading the weights of %s", source.name)
    _download(source.pinned_to(folder), [_WEIGHTS, _WEIGHTS_INDEX])
    if missing := [name for name in _weight_names(folder) if not (folder / name).is_file()]:
        _download(source.pinned_to(folder), [glob.escape(name) for name in missing])
    return folder


def _download(source: _Source, patterns: Sequence[str]) -> Path:
    """Returns the snapshot's folder. A pattern that matches nothing is no error."""
    from huggingface_hub import snapshot_download

    try:
        snapshot = snapshot_download(
            source.name,
            revision=source.revision,
            allow_patterns=list(patterns),
            cache_dir=source.config.download_dir,
            token=source.config.hf_token,
        )
    # Transport errors share no base class, and differ between the library's versions.
    except Exception as error:
        raise StartupError(_explain(source, error)) from error
    return Path(snapshot)


def _explain(source: _Source, error: Exception) -> str:
    from huggingface_hub import errors, is_offline_mode

    name = source.name
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms on the Hub and set HF_TOKEN to that account's"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{name} is neither a folder nor a model on the Hub: check {source.name_setting}, "
            "and set HF_TOKEN if the model is private"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {source.revision}: check {source.revision_setting}"
    if is_offline_mode():
        return f"no cache holds all of {name}: unset HF_HUB_OFFLINE, so that it can be downloaded"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            f"no cache holds all of {name}, and the Hub cannot be reached: "
            f"check the network and HF_TOKEN, or set {source.name_setting} to a folder"
        )
    reason = " ".join(str(error).split()) or type(error).__name__
    return f"cannot download {name}: {reason}"
