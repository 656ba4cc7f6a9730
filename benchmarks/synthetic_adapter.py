"""Writes a LoRA adapter with random weights for a model's folder, of which it reads config.json.

python -m benchmarks.synthetic_adapter MODEL FOLDER [--rank 16] [--seed 0]
"""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file


def linear_modules(model: Path) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each module that an adapter can change."""
    # Only now has a command chosen whose product this is.
    from prong.engine.adapters.updates import dense_projections
    from prong.engine.models.config.description import read_description
    from prong.engine.models.network import needs_of

    return {
        module: (rows, each.matrix.in_features)
        for each in dense_projections(needs_of(read_description(model), torch.float32))
        for module, rows in each.modules.items()
    }


def write_adapter(
    model: Path,
    folder: Path,
    rank: int = 16,
    seed: int = 0,
    *,
    targets: str = "",
    strength: float = 0.3,
    dtype: torch.dtype = torch.bfloat16,
    fields: Mapping[str, Any] | None = None,
) -> Path:
    """In PEFT's layout, for the modules in whose names the pattern `targets` is found.

    Each adds about `strength` times the size of its inputs. `fields` go into its config.
    """
    generator, tensors = torch.Generator().manual_seed(seed), {}
    modules = {
        name: size for name, size in linear_modules(model).items() if re.search(targets, name)
    }
    for module, (outputs, inputs) in modules.items():
        for half, shape, gain in (("A", (rank, inputs), 1), ("B", (outputs, rank), strength / 2)):
            values = torch.randn(shape, generator=generator) * gain / shape[1] ** 0.5
            tensors[f"base_model.model.{module}.lora_{half}.weight"] = values.to(dtype)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(model),
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": list(modules),
        **(fields or {}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    write_adapter(**vars(parser.parse_args()))
