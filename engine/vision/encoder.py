"""Makes a prompt of a chat's text and its images. Importing it imports no transformers."""

from collections.abc import Sequence

import torch

from ..config import EngineConfig
from ..execution.capacity import Capacity
from ..models.config.description import ModelDescription
from ..request import Picture, Tick
from ..scheduling.sequence_group import Prompt
from ..text.tokenizer import Tokenizer
from .files import FoundVision


def vision_bytes(
    found: FoundVision, model: ModelDescription, dtype: torch.dtype, capacity: Capacity
) -> int:
    """The device's memory for the tower, its work, and a step's features and spare angles."""
    return 0


class Vision:
    """A model's processor and tower, which load in the background. Its methods block, and raise
    RequestError. `text` is a rendered chat, with the template's placeholder for each picture."""

    def __init__(
        self, found: FoundVision, config: EngineConfig, model: ModelDescription,
        tokenizer: Tokenizer, dtype: torch.dtype, device: torch.device, capacity: Capacity,
    ) -> None: ...  # fmt: skip

    def token_ids(self, text: str, pictures: Sequence[Picture], tick: Tick) -> list[int]:
        """The prompt's ids, whether or not the context could hold them. It runs no tower."""
        raise NotImplementedError

    def prompt(self, text: str, pictures: Sequence[Picture], tick: Tick) -> Prompt:
        raise NotImplementedError

    def close(self) -> None: ...
