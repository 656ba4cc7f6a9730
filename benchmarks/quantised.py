"""Rounds a model's matrices into compressed-tensors' layouts, which vLLM reads too."""

from typing import Any

import torch
from torch import Tensor

_GROUP = 128


def quantization_config(bits: int) -> dict[str, Any]:
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    int4 = {"type": "int", "num_bits": 4, "symmetric": True, "group_size": _GROUP}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel"} if bits == 8 else int4 | {"strategy": "group"},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True} if bits == 8 else None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if bits == 8 else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def quantised(tensors: dict[str, Tensor], bits: int) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        parts = _rounded(tensor, bits) if name.endswith("_proj.weight") else {"": tensor}
        stored |= {name + suffix: part for suffix, part in parts.items()}
    return stored


def _rounded(weight: Tensor, bits: int) -> dict[str, Tensor]:
    if bits == 8:
        scales = weight.abs().amax(1, keepdim=True).float() / 448
        return {"": (weight / scales).to(torch.float8_e4m3fn), "_scale": scales}
    groups = weight.unflatten(1, (-1, _GROUP))
    scales = groups.abs().amax(2) / 7
    codes = ((groups / scales[..., None]).round().int() + 8).view(len(weight), -1, 8)
    words = (codes << torch.arange(0, 32, 4, device=weight.device)).sum(2).int()
    return {"_packed": words, "_scale": scales, "_shape": torch.tensor(weight.shape)}
