"""Finds a checkpoint's vision tower, with neither torch nor transformers."""

from dataclasses import dataclass
from pathlib import Path

from ..config import EngineConfig


@dataclass(frozen=True)
class FoundVision:
    """A checkpoint's vision tower, as its config states it."""


def find_vision(folder: Path, config: EngineConfig) -> FoundVision | None:
    """None for a model that takes no images, or with LANGUAGE_MODEL_ONLY."""
    return None
