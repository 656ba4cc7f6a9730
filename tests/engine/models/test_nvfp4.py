"""NVFP4 checkpoints, and ModelOpt's, against compressed-tensors and transformers."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.quantised import quantization_config
from prong.engine.errors import StartupError
from prong.engine.models.config.description import read_description
from prong.engine.models.network import weight_bytes
from tests.engine.models.test_hybrids import TEXT, add_vision_tower
from tests.engine.models.test_mixtures import assert_logits
from tests.engine.models.test_quantised import described, logits_of
from tests.engine.models.test_weights import edit_checkpoint, load
from tests.support.checkpoints import (
    E4M3,
    FORMATS,
    NVFP4,
    compressed,
    fp8,
    modelopt,
    nvfp4,
    quantise_model,
    quantise_modules,
)
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.rig import Rig

FP8 = partial(fp8, by_row=False)
COMPRESSED = FORMATS["nvfp4"][1]
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def kinds(network):
    matrices = [each.matrix for each in network.builder.projections] + [network.head_matrix]
    return " ".join(matrix.kind for matrix in matrices)


def mixed(**algorithms):
    layers = {name: {"quant_algo": key} for key, names in algorithms.items() for name in names}
    return modelopt("MIXED_PRECISION", "mtp*", quantized_layers=layers)


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16"])
def test_weights_equal_compressed_tensors_own_decompression(folder, preset):
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])

    def quantise(weight):
        # Groups so small that their scales are subnormal, and a row of zeros.
        weight[1] /= 2**16
        weight[2] = 0
        whole = generate_gparam(*weight.aminmax())
        groups = weight.unflatten(1, (-1, 16)).aminmax(dim=2)
        scales, _ = calculate_qparams(*groups, scheme.weights, whole)
        state = {"weight": weight, "weight_scale": scales, "weight_global_scale": whole}
        stored = NVFP4PackedCompressor.compress(state, scheme)
        return stored, NVFP4PackedCompressor.decompress(stored, scheme)["weight"].float()

    config = QuantizationConfig(config_groups={"group_0": scheme}, format="nvfp4-pack-quantized")
    plain = quantise_modules(folder, config.model_dump(mode="json"), {"_proj|lm_head": quantise})
    ours, theirs = load(folder, torch.bfloat16), load(plain, torch.bfloat16)
    assert kinds(ours) == " ".join(["nvfp4"] * 9)
    for found, expected in zip(ours.builder.projections, theirs.builder.projections, strict=True):
        assert torch.equal(found.matrix.dequantised(torch.bfloat16), expected.matrix.values)
    assert torch.equal(ours.head_matrix.dequantised(torch.bfloat16), theirs.head_matrix.values)
    assert len(ours.layers[0].parts[0].qkv.matrix.tensor_scales[:, 1].unique()) == 3


def test_a_group_whose_scale_is_zero_is_zero_whatever_its_codes(folder, device):
    quantise_model(folder, "modelopt_nvfp4")
    edit_checkpoint(folder, lambda all: all[f"{UP}.weight_scale"].view(torch.uint8)[:, 1].zero_())
    matrix = load(folder, device=device).layers[0].parts[1].gate_up.matrix
    # The first nibble of a row's words holds its first two groups.
    first, second = (matrix.values[160:] & 15).chunk(2, 1)
    assert first.any() and not second.any()


def test_mixed_groups_and_a_head_in_fp8(folder):
    attention = compressed("float-quantized", strategy="tensor")["config_groups"]["group_0"]
    groups = {
        "rest": NVFP4["config_groups"]["group_0"] | {"format": "nvfp4-pack-quantized"},
        "fp8": attention | {"format": "float-quantized", "targets": ["re:.*attn.*", "lm_head"]},
    }
    config = NVFP4 | {"format": "mixed-precision", "config_groups": groups, "ignore": []}
    plain = quantise_modules(folder, config, {"attn|lm_head": FP8, "mlp": COMPRESSED})
    rig = Rig(folder)
    assert kinds(rig.runner.decoder.network) == "fp8 fp8 nvfp4 nvfp4 " * 2 + "fp8"
    assert_logits(rig, plain)


def test_a_sparse_hybrid_as_nvidia_mixes_it(tmp_path, device):
    options = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_tiny_model(tmp_path / "model", **FAMILIES["qwen3_5_moe"] | options)
    add_vision_tower(folder)
    recurrent = [f"0.linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")]
    attention = [f"1.self_attn.{name}_proj" for name in "qkvo"]
    shared = [f"shared_expert.{name}_proj" for name in ("gate", "up", "down")]
    mlps = [f"{TEXT}layers.{at}.mlp.{name}" for at in (0, 1) for name in ("experts", *shared)]
    eights = [f"{TEXT}layers.{name}" for name in recurrent + attention]
    config = mixed(FP8=eights, W4A16_NVFP4=[*mlps, "lm_head"])
    plain = quantise_modules(folder, config, {"|".join(eights): FP8, "mlp.*_proj|lm_head": nvfp4})
    ours = load(folder, device=device)
    # A recurrent layer's rates are never held quantised.
    mlp = "nvfp4 " * 4
    assert kinds(ours) == f"fp8 plain fp8 {mlp}fp8 fp8 {mlp}nvfp4"
    exact = load(plain).layers[1].parts[1].gate_up.matrix.values
    assert torch.equal(ours.layers[1].parts[1].gate_up.matrix.dequantised(exact.dtype).cpu(), exact)
    if device.type == "cpu":
        assert_logits(Rig(folder), plain)


def test_a_hybrid_with_every_matrix_in_nvfp4(tmp_path):
    folder = write_tiny_model(tmp_path / "model", **FAMILIES["qwen3_next"])
    plain = quantise_model(folder, "nvfp4")
    assert_logits(Rig(folder), plain)


def test_gemmas_experts_alone_in_nvfp4(tmp_path):
    stacks = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}

    def pieces():
        """Each stack's name, and those of its pieces in order."""
        for layer in range(3):
            at = f"model.layers.{layer}.experts"
            for stack, parts in stacks.items():
                names = [f"{at}.{n}.{part}_proj.weight" for n in range(6) for part in parts]
                yield f"{at}.{stack}", names

    def unstack(tensors):
        for stack, names in pieces():
            parts = tensors.pop(stack).flatten(0, 1).chunk(len(names))
            tensors.update({name: part.clone() for name, part in zip(names, parts, strict=True)})

    def restack(tensors):
        for stack, names in pieces():
            tensors[stack] = torch.cat([tensors.pop(name) for name in names]).unflatten(0, (6, -1))

    folder = write_tiny_model(tmp_path / "model", **FAMILIES["gemma4_moe"])
    edit_checkpoint(folder, unstack)
    spared = [f"{TEXT}layers.{n}.{part}*" for n in range(3) for part in ("mlp", "self_attn")]
    plain = quantise_modules(folder, modelopt("NVFP4", "lm_head", *spared), {r"experts\.": nvfp4})
    edit_checkpoint(plain, restack)
    assert_logits(Rig(folder), plain)


def test_modelopts_own_file_is_enough_and_its_cache_scheme_changes_nothing(folder):
    plain = quantise_model(folder, "modelopt_nvfp4")
    expected = logits_of(Rig(folder)).clone()
    config = json.loads((folder / "config.json").read_text())
    stated = {"quant_algo": "NVFP4", "exclude_modules": config.pop("quantization_config")["ignore"]}
    own = {"quantization": stated | {"kv_cache_quant_algo": "FP8", "group_size": 16}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(json.dumps(own))
    scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(3.0)}
    edit_checkpoint(folder, lambda tensors: tensors.update(scale))
    rig = Rig(folder)
    assert torch.equal(logits_of(rig), expected)
    assert_logits(rig, plain)


def test_a_tied_model_takes_a_quantised_head_only_if_it_stores_one(tmp_path):
    folder = write_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    quantise_modules(folder, NVFP4 | {"ignore": []}, {"_proj": COMPRESSED})
    tied = load(folder)
    assert tied.head_matrix.values is tied.embedding and not tied.unplanned_bytes
    stored, exact = COMPRESSED(load_file(folder / "model.safetensors")["model.embed_tokens.weight"])
    edit_checkpoint(folder, lambda all: all.update({f"lm_head.{k}": stored[k] for k in stored}))
    untied = load(folder)
    assert torch.equal(untied.head_matrix.dequantised(torch.float32), exact)
    planned = weight_bytes(read_description(folder), torch.float32)
    assert planned < untied.builder.nbytes == planned + untied.unplanned_bytes


@pytest.mark.parametrize(
    ("config", "quantised", "plain"),
    [
        (modelopt("NVFP4"), [UP], ["lm_head"]),
        (modelopt("fp8", "model.layers.1"), ["lm_head", "model.layers.10.a"], ["model.layers.1.a"]),
        (
            modelopt("NVFP4", "*.mlp.gate", "o_proj"),
            ["a.mlp.gate_proj"],
            ["a.mlp.gate", "a.o_proj"],
        ),
        (modelopt("NVFP4", f"{TEXT}layers.0.mlp*"), ["model.layers.0.experts.0.up_proj"], [UP]),
        (modelopt("NVFP4", "mtp.layers.0*"), [UP], ["mtp.layers.0.mlp.up_proj", "mtp.fc"]),
        (mixed(FP8=["*.up_proj"]), [UP], ["mtp.layers.0.mlp.up_proj", "lm_head"]),
        (mixed(FP8=[UP]) | {"ignore": []}, [UP], ["mtp.layers.0.mlp.up_proj"]),
        ({"quantization": {"quant_algo": "FP8"}, "quant_method": "modelopt_fp4"}, [UP], []),
        ({"quant_algo": "FP8"}, [UP], []),
        (modelopt(None), [], [UP]),
    ],
)
def test_which_modules_a_modelopt_config_means(tmp_path, config, quantised, plain):
    scheme = described(tmp_path, config).quantisation.scheme
    assert [module for module in quantised + plain if scheme(module)] == quantised


def test_a_quantised_head_is_counted_at_its_own_size(tmp_path):
    with_head, without = (
        weight_bytes(described(tmp_path, NVFP4 | {"ignore": ignored}), torch.bfloat16)
        for ignored in ([], ["lm_head"])
    )
    # And eight bytes for the tensor's scale.
    assert without - with_head == 151_936 * 4096 * (16 - 4.5) / 8 - 8


def with_weights(**fields):
    weights = NVFP4["config_groups"]["group_0"]["weights"]
    return compressed("nvfp4-pack-quantized", **weights | fields)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (modelopt("NVFP4_AWQ"), "ModelOpt with quant_algo NVFP4_AWQ"),
        (modelopt("NVFP4", group_size=32), "NVFP4 with group_size 32"),
        (modelopt("NVFP4", pre_quant_scale=True), "pre_quant_scale"),
        (modelopt("MIXED_PRECISION"), "quantized_layers must be"),
        (mixed(MXFP8=[UP]), "quant_algo MXFP8"),
        (mixed(FP8=["*.gate_proj"], NVFP4=["*.up_proj"]), "gate_proj.* not quantised alike"),
        (with_weights(group_size=32), "group_size 32"),
        (with_weights(actorder="group"), "actorder group"),
    ],
)
def test_other_formats_are_refused_from_the_config_alone(tmp_path, config, message):
    with pytest.raises(StartupError, match=message):
        weight_bytes(described(tmp_path, config), torch.bfloat16)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("weight_scale", lambda t: (-t.float()).to(E4M3), "weight_scale in .* negative"),
        ("weight_scale", lambda t: (t.float() * torch.nan).to(E4M3), "not a number"),
        ("weight_scale_2", lambda t: t.repeat(2), r"weight_scale_2 .* shape \[2\]"),
        ("weight", torch.Tensor.float, "is F32, but.* U8"),
    ],
)
def test_a_tensor_that_contradicts_the_config_is_named(folder, key, change, message):
    quantise_model(folder, "modelopt_nvfp4")
    edit_checkpoint(folder, lambda all: all.update({f"{UP}.{key}": change(all[f"{UP}.{key}"])}))
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_compressed_tensors_reads_the_benchmarks_config_as_its_own_preset():
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    (ours,) = QuantizationConfig(**quantization_config("nvfp4")).config_groups.values()
    fields = {"num_bits", "type", "strategy", "group_size", "symmetric", "dynamic"}
    theirs = preset_name_to_scheme("NVFP4A16", ["Linear"])
    assert ours.weights.model_dump(include=fields) == theirs.weights.model_dump(include=fields)
