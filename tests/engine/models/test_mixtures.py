"""Models with experts, in each layout that their checkpoints come in, against transformers."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

from prong.engine.errors import StartupError
from prong.engine.models.config.description import read_description
from prong.engine.models.network import weight_bytes
from prong.engine.models.weights import repacking
from tests.engine.models.test_description import write_config
from tests.engine.models.test_quantised import logits_of, reference_logits
from tests.engine.models.test_weights import edit_checkpoint, load
from tests.engine.search.oracles import assert_equals_transformers, beams
from tests.support.checkpoints import FORMATS, MXFP4, SHAPE, gptq, quantise_model
from tests.support.models import FAMILIES, reference_model, write_tiny_model
from tests.support.rig import Rig

MIXTURES = ["mixtral", "qwen3_moe", "gpt_oss"]
WIDE = SHAPE | {"num_hidden_layers": 1, "moe_intermediate_size": 128, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixtures")
    return {name: write_tiny_model(root / name, eos_ids=(), **FAMILIES[name]) for name in MIXTURES}


def assert_logits(rig, plain):
    torch.testing.assert_close(logits_of(rig), reference_logits(plain), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", MIXTURES)
def test_beams(saved, name):
    prompt, model = random.Random(name).choices(range(512), k=70), reference_model(saved[name])
    assert_equals_transformers(Rig(saved[name]), model, (), prompt, beams(4, max_tokens=8))


@pytest.mark.parametrize(
    "fields",
    [
        {"norm_topk_prob": True, "decoder_sparse_step": 2},
        {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 5},
    ],
)
def test_qwen3s_options(tmp_path, fields):
    options = FAMILIES["qwen3_moe"] | {"num_hidden_layers": 3, "mlp_only_layers": []} | fields
    assert_logits(Rig(write_tiny_model(tmp_path, **options)), tmp_path)


@pytest.mark.parametrize(
    ("name", "published"),
    [("mixtral", "block_sparse_moe.experts.3.w3"), ("qwen3_moe", "mlp.experts.11.up_proj")],
)
def test_experts_load_one_by_one_or_stacked(saved, tmp_path, name, published):
    assert f"model.layers.1.{published}.weight" in load_file(saved[name] / "model.safetensors")
    folder = shutil.copytree(saved[name], tmp_path / "stacked")
    reference_model(saved[name]).save_pretrained(folder, save_original_format=False)
    assert "model.layers.1.mlp.experts.down_proj" in load_file(folder / "model.safetensors")
    assert_logits(Rig(folder), saved[name])


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_moe", "fp8_block"),
        ("qwen3_moe", "gptq"),
        ("qwen3_moe", "w4a16_zeros"),
        ("mixtral", "compressed_tensor"),
        ("mixtral", "awq"),
    ],
)
def test_quantised_experts(tmp_path, monkeypatch, family, name):
    config, quantise, _ = FORMATS[name]
    monkeypatch.setitem(
        FORMATS, name, (config | {"modules_to_not_convert": ["gate"]}, quantise, None)
    )
    folder = write_tiny_model(tmp_path / "model", family, num_local_experts=3, **WIDE)
    plain, rig = quantise_model(folder, name), Rig(folder)
    assert rig.runner.decoder.network.layers[0].parts[1].down.matrix.kind != "plain"
    assert_logits(rig, plain)


def test_stacked_fp8_experts(tmp_path):
    def stack(tensors):
        for suffix in ("", "_scale_inv"):
            gate, up, down = (
                torch.stack([tensors.pop(f"{at}.{n}.{part}_proj.weight{suffix}") for n in range(3)])
                for part in ("gate", "up", "down")
            )
            tensors[f"{at}.gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
            tensors[f"{at}.down_proj{suffix}"] = down

    at = "model.layers.0.mlp.experts"
    folder = write_tiny_model(tmp_path / "model", "qwen3_moe", num_local_experts=3, **WIDE)
    plain = quantise_model(folder, "fp8_block")
    edit_checkpoint(folder, stack)
    assert_logits(Rig(folder), plain)


@pytest.mark.parametrize("name", MIXTURES)
def test_quantising_at_load_rounds_each_row_and_spares_the_router(saved, name):
    rig = Rig(saved[name], settings={"quantization": "fp8"})
    ours, exact = (
        each.layers[1].parts[1] for each in (rig.runner.decoder.network, load(saved[name]))
    )
    assert torch.equal(ours.router, exact.router)
    for field in ("gate_up", "down"):
        weights = getattr(exact, field).matrix.values
        scales = weights.abs().amax(2, keepdim=True) / 448
        rounded = (weights / scales).to(torch.float8_e4m3fn).float() * scales
        assert torch.equal(getattr(ours, field).matrix.dequantised(torch.float32), rounded)


def test_mxfp4_stays_packed_and_equals_transformers_unpacking(saved, tmp_path, monkeypatch, device):
    monkeypatch.setattr(repacking, "WEIGHTS_AT_ONCE", 3000)
    packed = shutil.copytree(saved["gpt_oss"], tmp_path / "model")
    plain = quantise_model(packed, "mxfp4")
    ours, exact = load(packed, device=device).layers[1].parts[1], load(plain).layers[1].parts[1]
    for found, expected in [(ours.gate_up, exact.gate_up), (ours.down, exact.down)]:
        assert found.matrix.kind == "mxfp4"
        assert torch.equal(found.matrix.dequantised(torch.float32).cpu(), expected.matrix.values)
    assert_logits(Rig(packed), plain)


def test_gpt_oss_120b_takes_the_memory_that_mxfp4_implies(tmp_path):
    model = read_description(
        write_config(tmp_path, model_type="gpt_oss", quantization_config=MXFP4)
    )
    in_experts = 36 * 128 * 3 * 2880**2
    others = weight_bytes(
        read_description(write_config(tmp_path, model_type="gpt_oss")), torch.bfloat16
    )
    expected = others - 2 * in_experts + in_experts * 4.25 / 8
    # Rows are padded from 2,880 columns to 2,944.
    assert expected <= weight_bytes(model, torch.bfloat16) < expected * 2944 / 2880


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_experts_per_tok": 9}, "num_experts_per_tok must be at most the 8 experts"),
        ({"num_local_experts": 5000}, "num_local_experts must be at most 1024"),
        ({"quantization_config": gptq(desc_act=True)}, "experts quantised with desc_act"),
        ({"quantization_config": MXFP4}, "mixtral with mxfp4 experts"),
        ({"model_type": "gpt_oss", "quantization_config": gptq(group_size=64)}, "gptq experts"),
    ],
)
def test_what_cannot_run_is_refused_from_the_config_alone(tmp_path, fields, message):
    write_config(tmp_path, **{"model_type": "mixtral", **fields})
    with pytest.raises(StartupError, match=message):
        weight_bytes(read_description(tmp_path), torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "key", "tensor", "message"),
    [
        ("qwen3_moe", "mlp.experts.7.up_proj.weight", torch.ones(2, 64), r"7\.up_proj.*\[2, 64\]"),
        ("qwen3_moe", "mlp.experts.down_proj", torch.ones(5, 64, 48), "implies 12 matrices"),
        ("gpt_oss", "mlp.experts.down_proj", torch.ones(6, 64, 160), r"implies \[6, 160, 64\]"),
    ],
)
def test_a_wrong_tensor_is_named(saved, tmp_path, name, key, tensor, message):
    folder = shutil.copytree(saved[name], tmp_path / "model")
    edit_checkpoint(folder, lambda tensors: tensors.update({f"model.layers.1.{key}": tensor}))
    with pytest.raises(StartupError, match=message):
        load(folder)
