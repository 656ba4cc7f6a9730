"""Rounds a model's matrices into compressed-tensors' layouts, which vLLM reads too."""

from typing import Any

import torch
from torch import Tensor

_GROUP = 128
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_FOUR_BITS = {"num_bits": 4, "symmetric": True}
# For each form: compressed-tensors' format, and how it quantises weights and inputs.
_SCHEMES: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "fp8": (
        "float-quantized",
        _FP8 | {"strategy": "channel"},
        _FP8 | {"strategy": "token", "dynamic": True},
    ),
    "int4": (
        "pack-quantized",
        _FOUR_BITS | {"type": "int", "strategy": "group", "group_size": _GROUP},
        None,
    ),
    "nvfp4": (
        "nvfp4-pack-quantized",
        _FOUR_BITS | {"type": "float", "strategy": "tensor_group", "group_size": 16},
        None,
    ),
}
# Halfway between NVFP4's sizes.
_FP4_EDGES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
# One for all, since vLLM merges those of stacked modules. It holds weights of up to 0.16.
_GLOBAL_SCALE = 2.0**14


def quantization_config(form: str) -> dict[str, Any]:
    name, weights, inputs = _SCHEMES[form]
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def quantised(tensors: dict[str, Tensor], form: str) -> dict[str, Tensor]:
    rounded = {"fp8": _fp8, "int4": _int4, "nvfp4": _nvfp4}[form]
    stored: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        parts = rounded(tensor) if name.endswith("_proj.weight") else {"": tensor}
        stored |= {name + suffix: part for suffix, part in parts.items()}
    return stored


def _fp8(weight: Tensor) -> dict[str, Tensor]:
    scales = weight.abs().amax(1, keepdim=True).float() / 448
    return {"": (weight / scales).to(torch.float8_e4m3fn), "_scale": scales}


def _int4(weight: Tensor) -> dict[str, Tensor]:
    groups = weight.unflatten(1, (-1, _GROUP))
    scales = groups.abs().amax(2) / 7
    codes = ((groups / scales[..., None]).round().int() + 8).view(len(weight), -1, 8)
    words = (codes << torch.arange(0, 32, 4, device=weight.device)).sum(2).int()
    return {"_packed": words, "_scale": scales, "_shape": torch.tensor(weight.shape)}


def _nvfp4(weight: Tensor) -> dict[str, Tensor]:
    groups = weight.float().unflatten(1, (-1, 16)) * _GLOBAL_SCALE
    scales = (groups.abs().amax(2) / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    sizes = torch.bucketize(groups.abs() / scales.float()[..., None], groups.new_tensor(_FP4_EDGES))
    codes = (sizes + 8 * (groups < 0)).byte().flatten(1)
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    return {"_packed": pairs, "_scale": scales, "_global_scale": torch.tensor([_GLOBAL_SCALE])}
