"""Finds all that a worker will load, from configs alone. Importing it imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .adapters.files import FoundAdapters, base_config, find_adapters
from .checkpoint.hub import fetch_metadata
from .config import EngineConfig
from .drafting.files import FoundDrafter, find_drafter
from .errors import StartupError, UnknownFamilyError
from .models.config.description import ModelDescription, read_description
from .vision.files import FoundVision, find_vision

if TYPE_CHECKING:
    from .fallback.model import FallbackModel


@dataclass(frozen=True)
class ModelParts:
    """A model and what runs beside it, without their weights. `config` names the model itself."""

    config: EngineConfig
    model: ModelDescription
    # For a model that runs in transformers' code, which has none of the rest.
    fallback: FallbackModel | None = None
    adapters: FoundAdapters | None = None
    vision: FoundVision | None = None
    drafter: FoundDrafter | None = None


def find_parts(asked: EngineConfig) -> ModelParts:
    """Raises StartupError for whatever cannot run."""
    config, adapters = base_config(asked), find_adapters(asked) or None
    folder = fetch_metadata(config)
    try:
        model = read_description(folder, config)
    except UnknownFamilyError:
        pass
    else:
        vision, drafter = find_vision(folder, config), find_drafter(folder, config, model)
        return ModelParts(config, model, None, adapters, vision, drafter)
    from .fallback.model import inspect_model

    found = inspect_model(folder, config)
    if adapters:
        raise StartupError(
            f"{found.name} runs in transformers' code, where Prong applies no LoRA adapter: "
            "merge it into the model"
        )
    return ModelParts(config, found.description, found)
