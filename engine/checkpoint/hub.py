"""Gets a model's files: from its folder, else from a cache, else from the Hugging Face Hub."""

import glob
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ..config import EngineConfig
from ..errors import StartupError
from .hub_cache import cached_snapshots, listed_sizes, searched_caches, truncated_files
from .json_fields import read_fields

logger = logging.getLogger(__name__)

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CHAT_TEMPLATE = "chat_template.jinja"
_ADAPTER = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_METADATA = (
    _CONFIG,
    ADAPTER_CONFIG,
    "generation_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "modules.json",
    *_PROCESSOR,
)
_TOKENIZER_SETTINGS = (
    _CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE,
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# Any one of these is a whole vocabulary; the first is the quickest to load.
_VOCABULARIES = (
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("tokenizer.model",),
    ("tekken.json",),
)
# Between the tries of a download. The Hub may ask for longer ones, up to the limit.
_PAUSES_S = (1, 2, 4, 8)
_LONGEST_PAUSE_S = 60
_PROCESSOR_WAIT_S = 5

# The snapshot that each revision stood for when this process first looked. A branch can move,
# on the Hub or on a shared volume, between reading a model's config and reading its weights.
_snapshots: dict[tuple[object, ...], Path] = {}


@dataclass(frozen=True)
class _Source:
    """A folder or a repository, from which files are wanted."""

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
    folder = _model_folder(config)
    if not (folder / _CONFIG).is_file():
        raise StartupError(
            f"{config.model} has no {_CONFIG}: set MODEL_NAME to a model in transformers' format"
        )
    return folder


def fetch_tokenizer(config: EngineConfig) -> Path:
    """A folder with the tokenizer that the operator names, or else the served commit's."""
    name = config.tokenizer or config.model
    if name == config.model and not config.tokenizer_revision:
        source = _model_source(config).pinned_to(_model_folder(config))
    else:
        revision = config.tokenizer_revision
        source = _Source(config, name, revision, "TOKENIZER_NAME", "TOKENIZER_REVISION")
    folder = _on_disk(source, _has_tokenizer) or _download_tokenizer(source)
    if not _has_vocabulary(folder):
        raise StartupError(
            f"{source.name} has no tokenizer.json: set TOKENIZER_NAME to a model that has one"
        )
    return folder


def fetch_processor(config: EngineConfig) -> Path:
    """A folder with the image processor's settings, if they can be had.

    A cache may hold only what text needs. Text must then start soon, with or without the Hub.
    """
    folder = _model_folder(config)
    source = _model_source(config).pinned_to(folder)
    has_all = partial(_has_files, names=[name for name in _PROCESSOR if _offers(folder, [name])])
    if found := folder if has_all(folder) else _on_disk(source, has_all):
        return found

    def download() -> None:
        with suppress(Exception):
            _download_once(source, _PROCESSOR)

    thread = threading.Thread(target=download, name="prong-processor", daemon=True)
    thread.start()
    thread.join(_PROCESSOR_WAIT_S)
    return _on_disk(source, has_all) or folder


def fetch_weights(config: EngineConfig) -> list[Path]:
    """The model's safetensors files, downloaded if they are not on disk."""
    source = _model_source(config)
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
    """The model's safetensors files, or none if they have yet to be downloaded."""
    folder = _on_disk(_model_source(config), _has_model)
    return [folder / name for name in _weight_names(folder)] if folder else []


def fetch_adapter(config: EngineConfig, name: str) -> Path:
    """The folder of one of LORA_MODULES, which is given by its path or its id."""
    return _adapter_folder(_Source(config, name, None, "LORA_MODULES", "LORA_MODULES"))


def fetch_own_adapter(config: EngineConfig) -> Path | None:
    """The folder of the adapter that MODEL_NAME names, or None if it names a whole model."""
    return _adapter_folder(_model_source(config)) if _is_adapter(_model_folder(config)) else None


def offers_tokenizer(folder: Path) -> bool:
    """Whether `fetch_tokenizer` would find one in this folder, or in its repository."""
    return any(_offers(folder, names) for names in _VOCABULARIES)


def _adapter_folder(source: _Source) -> Path:
    folder = _on_disk(source, _has_adapter) or _download(source, (*_ADAPTER, CHAT_TEMPLATE))
    for name in _ADAPTER:
        if not (folder / name).is_file():
            raise StartupError(
                f"{source.name} has no {name}: set {source.name_setting} to a LoRA adapter that "
                "PEFT saved as safetensors"
            )
    return folder


def _offers(folder: Path, names: Sequence[str]) -> bool:
    return _has_files(folder, names) or listed_sizes(folder).keys() >= set(names)


def _is_adapter(folder: Path) -> bool:
    """Trainers leave a config.json beside an adapter, and an adapter beside its merged model."""
    return _has_files(folder, [ADAPTER_CONFIG]) and not any(
        _offers(folder, [_CONFIG, name]) for name in (_WEIGHTS, _WEIGHTS_INDEX)
    )


def _has_adapter(folder: Path) -> bool:
    return _has_files(folder, _ADAPTER) and not truncated_files(folder, _ADAPTER)


def _has_only_adapter(folder: Path) -> bool:
    return _is_adapter(folder) and _has_adapter(folder)


def _model_key(config: EngineConfig) -> tuple[object, ...]:
    return config.model, config.revision, searched_caches(config)


def _model_source(config: EngineConfig) -> _Source:
    snapshot = _snapshots.get(_model_key(config))
    return _Source(config, config.model, snapshot.name if snapshot else config.revision)


def _model_folder(config: EngineConfig) -> Path:
    source, key = _model_source(config), _model_key(config)
    folder = _on_disk(source, lambda each: _has_model(each) or _has_only_adapter(each))
    folder = folder or _snapshots.get(key) or _download(source, _METADATA)
    _snapshots.setdefault(key, folder)
    return folder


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
    """Whether it has both config and weights, so that the two never come from two commits."""
    if truncated_files(folder, [*_METADATA, _WEIGHTS_INDEX]):
        return False
    names = _weight_names(folder)
    has_all = bool(names) and _has_files(folder, [_CONFIG, *names])
    return has_all and not truncated_files(folder, map(glob.escape, names))


def _has_vocabulary(folder: Path) -> bool:
    return any(_has_files(folder, names) for names in _VOCABULARIES)


def _has_tokenizer(folder: Path) -> bool:
    has_all = _has_vocabulary(folder) and _has_files(folder, ["tokenizer_config.json"])
    return has_all and not truncated_files(folder, chain(_TOKENIZER_SETTINGS, *_VOCABULARIES))


def _weight_names(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).is_file():
        return [_WEIGHTS]
    if (folder / _WEIGHTS_INDEX).is_file():
        weight_map = read_fields(folder / _WEIGHTS_INDEX).section("weight_map")
        return sorted(set(map(str, weight_map.values())))
    return []


def _download_tokenizer(source: _Source) -> Path:
    # Optional files go first: a snapshot that has the vocabulary is taken to be complete.
    folder = _download(source, _TOKENIZER_SETTINGS)
    for names in _VOCABULARIES:
        if not _has_vocabulary(folder) or truncated_files(folder, names):
            _download(source.pinned_to(folder), names)
    return folder


def _download_weights(source: _Source) -> Path:
    folder = _download(source, _METADATA)
    logger.info("Downloading the weights of %s", source.name)
    _download(source.pinned_to(folder), [_WEIGHTS, _WEIGHTS_INDEX])
    if names := _weight_names(folder):
        _download(source.pinned_to(folder), [glob.escape(name) for name in names])
    return folder


def _download(source: _Source, patterns: Sequence[str]) -> Path:
    """Returns the snapshot's folder. A pattern that matches nothing is no error."""
    pauses = iter(_PAUSES_S)
    while True:
        try:
            return _download_once(source, patterns)
        # Transport errors share no base class, and differ between the library's versions.
        except Exception as error:
            if not _may_pass(error) or (pause_s := next(pauses, None)) is None:
                raise StartupError(_explain(source, error)) from error
            pause_s = min(max(pause_s, _retry_after_s(error)), _LONGEST_PAUSE_S)
            logger.warning("Asking for %s again in %g s: %s", source.name, pause_s, _reason(error))
        time.sleep(pause_s)


def _download_once(source: _Source, patterns: Sequence[str]) -> Path:
    from huggingface_hub import is_offline_mode, snapshot_download

    fetch = partial(
        snapshot_download,
        source.name,
        revision=source.revision,
        allow_patterns=list(patterns),
        cache_dir=source.config.download_dir,
        token=source.config.hf_token,
    )
    folder = Path(str(fetch()))
    if not listed_sizes(folder) and not is_offline_mode():
        # The Hub failed, and the library has passed off what was cached. A dry run raises instead.
        fetch(dry_run=True)
        folder = Path(str(fetch()))
    if truncated := truncated_files(folder, patterns):
        logger.warning("The cache holds only part of %s; fetching again", ", ".join(truncated))
        again = [glob.escape(name) for name in truncated]
        fetch(revision=folder.name, allow_patterns=again, force_download=True)
    return folder


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it wraps: the library reports most failures as a cache miss."""
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: Exception) -> Any:
    """The Hub's refusal, or None if it never answered."""
    return next(filter(None, (getattr(each, "response", None) for each in _causes(error))), None)


def _may_pass(error: Exception) -> bool:
    from huggingface_hub import errors, is_offline_mode

    if response := _response(error):
        return bool(response.status_code in (408, 429) or response.status_code >= 500)
    is_disks = isinstance(error, OSError) and error.errno is not None
    return not (is_disks or isinstance(error, errors.HFValidationError) or is_offline_mode())


def _retry_after_s(error: Exception) -> int:
    seconds = response.headers.get("Retry-After", "") if (response := _response(error)) else ""
    return int(seconds) if seconds.isdecimal() else 0


def _reason(error: Exception) -> str:
    """Why a download failed. The library's own message may hold a header or a signed URL."""
    if response := _response(error):
        return f"the Hub answered with status {response.status_code}"
    *_, first = _causes(error)
    return (isinstance(first, OSError) and first.strerror) or type(first).__name__


def _explain(source: _Source, error: Exception) -> str:
    from huggingface_hub import errors, is_offline_mode

    def is_a(*kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in _causes(error))

    name = source.name
    if is_a(errors.GatedRepoError):
        return f"{name} is gated: accept its terms on the Hub and set HF_TOKEN to that account's"
    if is_a(errors.RepositoryNotFoundError, errors.HFValidationError):
        return (
            f"{name} is neither a folder nor a model on the Hub: check {source.name_setting}, "
            "and set HF_TOKEN if the model is private"
        )
    if is_a(errors.RevisionNotFoundError):
        return f"{name} has no revision {source.revision}: check {source.revision_setting}"
    if is_offline_mode():
        return f"no cache holds all of {name}: unset HF_HUB_OFFLINE, so that it can be downloaded"
    if not _may_pass(error):
        advice = "check HF_TOKEN" if _response(error) else "check DOWNLOAD_DIR and its disk"
    else:
        advice = "start again later" if _response(error) else "check the network"
    return (
        f"cannot download {name} ({_reason(error)}): {advice}, "
        f"or set {source.name_setting} to a folder"
    )
