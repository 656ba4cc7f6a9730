"""Quantised checkpoints, against transformers on the weights that they stand for."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import DynamicCache

from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_model
from prong.config.settings import checked_config
from prong.engine.checkpoint import tensors as checkpoint
from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.execution.buffers import allocate_buffers, total_bytes
from prong.engine.execution.capacity import Capacity
from prong.engine.models.config.description import read_description
from prong.engine.models.network import weight_bytes
from prong.engine.models.weights import repacking
from tests.engine.models.test_weights import edit_checkpoint, load
from tests.support.checkpoints import FORMATS, SHAPE, compressed, gptq, quantise_model
from tests.support.models import reference_model, write_tiny_model
from tests.support.rig import Rig

PROMPT = list(range(3, 23))
QWEN3_8B = {
    "model_type": "qwen3",
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("original"), "qwen2", eos_ids=[], **SHAPE)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def described(folder, quantisation=None, **settings):
    (folder / "config.json").write_text(
        json.dumps(QWEN3_8B | {"quantization_config": quantisation})
    )
    return read_description(folder, EngineConfig("", **settings))


def logits_of(rig):
    rig.run(PROMPT, max_tokens=0, prompt_logprobs=0)
    return rig.logits[: len(PROMPT) - 1].cpu()


def reference_logits(folder, **options):
    return reference_model(folder)(torch.tensor([PROMPT]), **options).logits[0, :-1]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_loads_in_small_pieces(folder, monkeypatch, name, device):
    monkeypatch.setattr(checkpoint, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(repacking, "WEIGHTS_AT_ONCE", 30_000)
    plain = load(quantise_model(folder, name))
    found = load(folder, device=device).builder.projections
    assert len(found) == 8
    for ours, exact in zip(found, plain.builder.projections, strict=True):
        assert torch.equal(ours.matrix.dequantised(torch.float32).cpu(), exact.matrix.values)


@pytest.mark.parametrize(
    "name", ["fp8_block", "compressed_channel", "awq", "gptq_reordered", "nvfp4"]
)
def test_logits_greedy_tokens_and_beams_equal_transformers(folder, name):
    plain, rig = quantise_model(folder, name), Rig(folder)
    torch.testing.assert_close(logits_of(rig), reference_logits(plain), atol=1e-4, rtol=0)
    for width, params in [(1, {"temperature": 0}), (3, {"use_beam_search": True})]:
        expected = reference_model(plain).generate(
            torch.tensor([PROMPT]), max_new_tokens=5, num_beams=width, num_return_sequences=width
        )
        found = rig.run(PROMPT, max_tokens=5, n=width, **params)
        assert [list(each.token_ids) for each in found] == expected[:, len(PROMPT) :].tolist()


def test_quantising_at_load_equals_a_checkpoint_with_a_scale_for_each_row(folder, monkeypatch):
    monkeypatch.setattr(repacking, "WEIGHTS_AT_ONCE", 30_000)
    monkeypatch.setitem(FORMATS, "rows", ({"quant_method": "fp8"}, FORMATS["fbgemm"][1], None))
    rig = Rig(folder, settings={"quantization": "fp8"})
    expected = reference_logits(quantise_model(folder, "rows"))
    torch.testing.assert_close(logits_of(rig), expected, atol=1e-4, rtol=0)


def test_an_fp8_cache_equals_transformers_with_its_cache_rounded(original):
    def rounded(states):
        scales = 2 ** (states.abs().amax(-1, keepdim=True).log2().floor() - 7)
        return (states / scales).to(torch.float8_e4m3fn).float() * scales

    class Rounding(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(rounded(keys), rounded(values), *args, **kwargs)

    found = logits_of(Rig(original, settings={"kv_cache_dtype": "fp8"}))
    error = found - reference_logits(original, past_key_values=Rounding())
    # A value on the edge between two codes may round either way.
    assert error.norm() < (found - reference_logits(original)).norm() / 10


@pytest.mark.parametrize(
    ("name", "bits"),
    [("fp8_block", 8), ("compressed_tensor", 8), (None, 8), ("gptq", 4 + 32 / 128), ("nvfp4", 4.5)],
)
def test_weights_take_the_memory_that_their_format_implies(tmp_path, name, bits):
    model = described(tmp_path, name and FORMATS[name][0], quantization="fp8")
    in_matrices, others = 6_945_767_424, 1_244_967_936
    expected = in_matrices * bits / 8 + 2 * others
    assert expected <= weight_bytes(model, torch.bfloat16) < 1.001 * expected


def test_an_fp8_cache_takes_half_the_memory_and_a_scale(tmp_path):
    def a_page(model):
        sizes = (Capacity(pages, 1, 16, 16) for pages in (0, 1))
        none, one = (total_bytes(allocate_buffers(model, s, torch.bfloat16, "meta")) for s in sizes)
        return one - none

    ratio = a_page(described(tmp_path, kv_cache_dtype="fp8")) / a_page(described(tmp_path))
    assert ratio == pytest.approx((128 + 4) / 256, abs=1e-4)


@pytest.mark.parametrize("kind", ["fp8", "int4", "nvfp4"])
def test_the_benchmarks_write_quantised_models(tmp_path, kind):
    shape = replace(SHAPES["tiny"], vocab=300, hidden=128, tied=False)
    write_model(shape, tmp_path / "plain")
    write_model(replace(shape, form=kind), tmp_path / kind)
    exact, rounded = (
        load(tmp_path / name).layers[0].parts[0].qkv.matrix for name in ("plain", kind)
    )
    assert rounded.kind == kind
    assert (rounded.dequantised(torch.float32) - exact.values).norm() < 0.15 * exact.values.norm()


@pytest.mark.parametrize(("given", "kept"), [("AWQ_Marlin", "awq-marlin"), ("None", None)])
def test_vllms_spellings_are_understood(given, kept):
    options = checked_config("model", quantization=given, kv_cache_dtype="fp8_e4m3")
    assert (options.quantization, options.kv_cache_dtype) == (kept, "fp8")


def test_an_older_gptq_checkpoint_is_known_by_its_own_file(tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    scheme = described(tmp_path).quantisation.scheme("model.layers.0.mlp.up_proj")
    assert (scheme.layout, scheme.group) == ("gptq", 64)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ with version gemv"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "group size of 64"),
        ({"quant_method": "fp8", "ignored_layers": ["k_proj"]}, "k_proj.* not quantised alike"),
        ({"quant_method": "fp8", "ignored_layers": ["("]}, "bad module pattern"),
        (gptq(bits=8), "GPTQ with bits 8"),
        (gptq(checkpoint_format="marlin"), "marlin"),
        (gptq(dynamic={"+:.*down_proj": {"bits": 3}}), "bits 3"),
        (gptq(group_size=8192), "down_proj has 12288 inputs"),
        (compressed("int-quantized"), "int-quantized"),
        (compressed("mxfp4-pack-quantized"), "mxfp4"),
        (compressed("pack-quantized", num_bits=8), "num_bits 8"),
        (FORMATS["w4a16"][0] | {"ignore": []}, "actorder group for lm_head"),
        (compressed("pack-quantized") | {"transform_config": {"a": 1}}, "transform_config"),
        (None, "QUANTIZATION is awq, but this checkpoint is not quantised"),
    ],
)
def test_other_formats_are_refused_from_the_config_alone(tmp_path, config, message):
    with pytest.raises(StartupError, match=message):
        weight_bytes(described(tmp_path, config, quantization="awq"), torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("fp8_block", "mlp.up_proj.weight_scale_inv", lambda t: t.T, r"inv.*\[2, 3\]"),
        ("fp8_block", "mlp.up_proj.weight", torch.Tensor.half, "is F16, but.* F8_E4M3"),
        ("gptq_reordered", "mlp.up_proj.g_idx", lambda t: t.flip(0), "up_proj.g_idx differs"),
        ("gptq_reordered", "mlp.down_proj.g_idx", lambda t: t // 2, "groups of 32"),
    ],
)
def test_a_tensor_that_contradicts_the_config_is_named(folder, name, key, change, message):
    quantise_model(folder, name)
    key = f"model.layers.1.{key}"
    edit_checkpoint(
        folder, lambda tensors: tensors.update({key: change(tensors[key]).contiguous()})
    )
    with pytest.raises(StartupError, match=message):
        load(folder)
