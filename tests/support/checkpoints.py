"""Rewrites a tiny model in each quantiser's layout, beside the plain model that it stands for.

test_quantised_layouts.py holds these packers to words that the quantisers themselves produced.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

E4M3 = torch.float8_e4m3fn
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Several scale blocks each way, and keys that fill one.
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}


def words(codes, places=range(8)):
    runs = codes.long().unflatten(-1, (-1, 8))[..., list(places)]
    return (runs << 4 * torch.arange(8)).sum(-1).int()


# Each takes codes [rows, columns], scales and zeros [rows, groups], and each column's group.
def pack_awq(codes, scales, zeros, groups):
    places = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes.T, places), "qzeros": words(zeros.T, places), "scales": scales.T}


def pack_gptq(codes, scales, zeros, groups, version=1):
    qzeros = words(zeros.T - int(version == 1))
    return {"qweight": words(codes).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}


def pack_compressed(codes, scales, zeros, groups):
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_g_idx": groups.int()}
    return tensors | ({} if (zeros == 8).all() else {"weight_zero_point": words(zeros.T).T})


def int4(weight, pack, group, symmetric=False, reordered=False):
    depth = weight.shape[1]
    order = torch.randperm(depth, generator=torch.Generator().manual_seed(depth))
    order = order if reordered else torch.arange(depth)
    groups = order.argsort() // (group or depth)
    low, high = weight[:, order].unflatten(1, (-1, group or depth)).aminmax(dim=2)
    scales = (torch.maximum(-low, high) / 7 if symmetric else (high - low) / 15).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round()
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return pack(codes, scales, zeros, groups), (codes - zeros[:, groups]) * scales[:, groups]


def fp8(weight, by_row):
    scales = (weight.abs().amax(1, keepdim=True) if by_row else weight.abs().max()) / 448
    codes = (weight / scales).to(E4M3)
    tensors = {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor(1e-6)}
    return tensors, codes.float() * scales


def fp8_blocks(weight, name):
    """By transformers' own quantiser."""
    owner = type("Quantiser", (), {"quantization_config": FineGrainedFP8Config()})
    tensors = Fp8Quantize(owner).convert({"it.weight": [weight]})
    codes, scales = tensors["it.weight"], tensors["it.weight_scale_inv"]
    exact = codes.float() * torch.kron(scales.contiguous(), torch.ones(128, 128))
    return {"weight": codes, name: scales}, exact


def fp8_blocks_of_modelopt(weight):
    tensors, exact = fp8_blocks(weight, "weight_scale")
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, exact


def nvfp4(weight, divides=False):
    """In ModelOpt's layout, or with a divisor in compressed-tensors'."""
    groups, whole = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / 6 / whole).to(E4M3)
    factors = (scales.float() / (1 / whole) if divides else scales.float() * whole)[..., None]
    codes = ((groups / factors)[..., None] - FP4_VALUES).abs().argmin(-1)
    pairs = words(codes.flatten(1)).view(torch.uint8)
    tensors = {"weight": pairs, "weight_scale_2": whole, "input_scale": torch.tensor(1e-6)}
    if divides:
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / whole[None]}
    return tensors | {"weight_scale": scales}, (FP4_VALUES[codes] * factors).flatten(1)


def mxfp4(stack):
    """Random blocks of about the weights' size, and what transformers makes of them."""
    generator, shape = torch.Generator().manual_seed(0), stack.mT[..., ::32].shape
    blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
    scales = (torch.randint(123, 127, shape, generator=generator) + stack.std().log2()).byte()
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(
        blocks, scales
    ).float()


def compressed(form, ignore=(), **weights):
    inputs = {"type": "float", "num_bits": 8} if form == "float-quantized" else None
    weights = (inputs or {"type": "int", "num_bits": 4}) | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *ignore],
    }


def gptq(**fields):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, **fields}


def modelopt(algorithm, *ignore, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": list(ignore), **fields}


NVFP4 = compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16)
# The config, how to quantise a weight, and a pattern for the modules that stay as they are.
FORMATS = {
    "fp8_tensor": (
        {"quant_method": "fp8", "ignored_layers": ["model.layers.0.mlp.down_proj"]},
        partial(fp8, by_row=False),
        r"0\.mlp\.down",
    ),
    "fp8_block": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        partial(fp8_blocks, name="weight_scale_inv"),
        None,
    ),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["self_attn", "lm_head"]},
        partial(fp8, by_row=True),
        "self_attn",
    ),
    "compressed_tensor": (
        compressed("float-quantized", strategy="tensor"),
        partial(fp8, by_row=False),
        None,
    ),
    "compressed_channel": (
        compressed("float-quantized", [r"re:.*\.1\.mlp.*"], strategy="channel"),
        partial(fp8, by_row=True),
        r"1\.mlp",
    ),
    "compressed_block": (
        compressed("float-quantized", strategy="block", block_structure=[128, 128]),
        partial(fp8_blocks, name="weight_scale"),
        None,
    ),
    "awq": (
        {"quant_method": "awq", "version": "GEMM", "modules_to_not_convert": ["model.layers.0"]},
        partial(int4, pack=pack_awq, group=128),
        r"layers\.0",
    ),
    "gptq": (gptq(), partial(int4, pack=pack_gptq, group=128, symmetric=True), None),
    "gptq_channel": (
        gptq(group_size=-1, sym=False, desc_act=True, dynamic={"-:.*o_proj": {}}),
        partial(int4, pack=pack_gptq, group=0),
        "o_proj",
    ),
    "gptq_reordered": (
        gptq(group_size=32, sym=False, desc_act=True),
        partial(int4, pack=pack_gptq, group=32, reordered=True),
        None,
    ),
    "gptq_v2": (
        gptq(group_size=64, sym=False, checkpoint_format="gptq_v2"),
        partial(int4, pack=partial(pack_gptq, version=2), group=64),
        None,
    ),
    "w4a16": (
        compressed("pack-quantized", strategy="group", group_size=128, actorder="group"),
        partial(int4, pack=pack_compressed, group=128, symmetric=True, reordered=True),
        None,
    ),
    "w4a16_zeros": (
        compressed("pack-quantized", strategy="group", group_size=32, symmetric=False),
        partial(int4, pack=pack_compressed, group=32),
        None,
    ),
    "nvfp4": (NVFP4, partial(nvfp4, divides=True), None),
    "modelopt_nvfp4": (modelopt("NVFP4", "lm_head", "model.layers.1.mlp*"), nvfp4, r"1\.mlp"),
    "modelopt_fp8": (modelopt("FP8", "lm_head"), partial(fp8, by_row=False), None),
    "modelopt_block": (modelopt("fp8_pb_wo", "lm_head"), fp8_blocks_of_modelopt, None),
}


# For gpt-oss alone.
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}


def quantise_model(folder, name):
    """In place. Returns the folder of the plain model with the same rounded weights."""
    config, quantise, kept = (MXFP4, mxfp4, None) if name == "mxfp4" else FORMATS[name]
    matrices = r"_proj$" if name == "mxfp4" else r"(_proj\w*|\.w\d)\.weight$"
    return quantise_modules(folder, config, ({kept: None} if kept else {}) | {matrices: quantise})


def quantise_modules(folder, config, quantisers):
    """The same, with each tensor's quantiser, or None, by the first pattern in its name."""
    plain = shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    stored = {key: value.clone() for key, value in load_file(plain / "model.safetensors").items()}
    exact = dict(stored)
    for key in exact:
        quantise = next((each for name, each in quantisers.items() if re.search(name, key)), None)
        if quantise:
            tensors, exact[key] = quantise(stored.pop(key))
            module = key.removesuffix("weight")
            stored |= {module + part: value.contiguous() for part, value in tensors.items()}
    for target, tensors in ((folder, stored), (plain, exact)):
        save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"quantization_config": config}))
    return plain
