"""Finds a checkpoint's vision tower, with neither torch nor transformers."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint.hub import fetch_processor
from ..checkpoint.json_fields import JsonFields, read_fields
from ..checkpoint.overrides import overridden
from ..config import EngineConfig
from ..errors import StartupError
from ..models.config.description import parse_description
from .families import FAMILIES
from .family import Stated, VisionFamily, inner

log = logging.getLogger(__name__)

_SETTING = Path("MM_PROCESSOR_KWARGS")


@dataclass(frozen=True)
class FoundVision:
    """A checkpoint's vision tower, as its config states it."""

    config: JsonFields
    # None if the model's files cannot serve images. Text is served all the same.
    family: VisionFamily | None
    problem: str = ""


def find_vision(folder: Path, config: EngineConfig) -> FoundVision | None:
    """None for a model that takes no images, or with LANGUAGE_MODEL_ONLY."""
    if config.language_model_only:
        return None
    stated = read_fields(folder / "config.json")
    whole = JsonFields(stated.path, overridden(stated.values, config.hf_overrides))
    kind = FAMILIES.get(str(whole.values.get("model_type")))
    if kind is None or not whole.has("vision_config"):
        return None
    asked = JsonFields(_SETTING, config.mm_processor_kwargs)
    if unread := asked.values.keys() - kind.options:
        log.warning("In %s, %s has no effect on this model", _SETTING, ", ".join(sorted(unread)))
    try:
        vision = JsonFields(whole.path, {**kind.defaults, **whole.section("vision_config")})
        files = (whole, vision, *_read_processor(fetch_processor(config)))
        text_width = parse_description(whole, config).hidden_size
        kind(Stated(*files, JsonFields(_SETTING, {}), text_width))
    except StartupError as error:
        log.warning("Jobs with images will fail: %s", error)
        return FoundVision(whole, None, str(error))
    # Whatever fails now is the operator's setting, which fails the start.
    return FoundVision(whole, kind(Stated(*files, asked, text_width)))


def _read_processor(folder: Path) -> tuple[JsonFields, JsonFields]:
    """The image processor's settings, and the whole processor's. transformers 5 nests the two."""
    path, older = folder / "processor_config.json", folder / "preprocessor_config.json"
    processor = read_fields(path) if path.exists() else JsonFields(path, {})
    if processor.has("image_processor"):
        return inner(processor, "image_processor"), processor
    if not older.exists():
        raise StartupError(
            f"the model has no {older.name}; if this is a cached copy, download it again"
        )
    return read_fields(older), processor
