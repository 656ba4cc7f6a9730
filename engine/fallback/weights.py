"""Loads a fallback model's weights, and says how much memory it will use."""

from pathlib import Path

import torch
from torch import nn

from ..errors import StartupError
from ..execution.capacity import Capacity
from .model import FallbackModel, failure, refusal
from .self_check import TOLERANCES, disagreement

# transformers allocates as it goes: about this many float32 copies of a result exist at once.
_COPIES = 3


def working_bytes(fallback: FallbackModel, capacity: Capacity) -> int:
    """An estimate of what transformers allocates during a step."""
    layers = capacity.tokens * fallback.widest
    head = capacity.draws * fallback.layout.vocab_size
    return 4 * _COPIES * max(layers, head)


def load_model(
    fallback: FallbackModel, folder: Path, dtype: torch.dtype, device: torch.device
) -> nn.Module:
    try:
        model, report = fallback.model_class.from_pretrained(
            folder, config=fallback.config, dtype=dtype, attn_implementation="eager",
            use_safetensors=True, local_files_only=True, trust_remote_code=False,
            output_loading_info=True,
        )  # fmt: skip
        model = model.to(device).eval().requires_grad_(False)
    except Exception as error:
        raise StartupError(f"loading the weights in {folder} {failure(error)}") from error
    # transformers would fill these with random numbers.
    if missing := report["missing_keys"]:
        raise StartupError(f"the weights in {folder} lack {min(missing)}: check MODEL_NAME")
    return model


def check_model(model: nn.Module, fallback: FallbackModel, dtype: torch.dtype) -> None:
    """Refuses a model whose logits on the paged cache are not its own."""
    try:
        found = disagreement(model, fallback, dtype)
    except Exception as error:
        raise refusal(fallback.name, f"{failure(error)} on the paged cache") from error
    if not found <= TOLERANCES[dtype]:
        hint = "" if dtype == torch.float32 else ", which DTYPE=float32 cures if it is rounding"
        reason = f"differs on the paged cache from its own forward pass by {found:.1%}{hint}"
        raise refusal(fallback.name, reason)
