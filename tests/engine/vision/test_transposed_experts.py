"""Qwen3-VL-MoE is published with its experts' inputs first."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.images import write_vision_model
from tests.support.rig import Rig, assert_same_choices

FP8 = {
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", "model.layers.0.self_attn", "model.layers.0.mlp.gate"],
}


@pytest.mark.parametrize("in_fp8", [False, True])
def test_both_layouts_give_the_same_answer(tmp_path, in_fp8):
    sizes = {"hidden_size": 384, "moe_intermediate_size": 256, "num_experts": 3}
    write_vision_model(tmp_path, "qwen3_vl_moe", num_hidden_layers=1, **sizes)
    path, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    if in_fp8:
        config.write_text(
            json.dumps(json.loads(config.read_bytes()) | {"quantization_config": FP8})
        )
        for name in [name for name in tensors if ".experts." in name]:
            blocks = tensors[name][:, ::128, ::128].abs() + 0.5
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = blocks.contiguous()
    turned = {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
    answers = []
    for layout in tensors, tensors | turned:
        save_file(layout, path)
        answers.append(Rig(tmp_path).run("Hello", temperature=0, max_tokens=2, logprobs=3))
    assert_same_choices(*answers, tolerance=0)
