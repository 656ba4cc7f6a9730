"""Models with Gated DeltaNet layers: their checkpoints, their states and their memory."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from prong.engine.config import EngineConfig
from prong.engine.errors import RequestError, StartupError
from prong.engine.models.config.description import read_description
from prong.engine.models.network import weight_bytes
from prong.engine.request import SamplingParams
from prong.service.startup import load_engine
from tests.engine.models.test_description import write_config
from tests.engine.models.test_mixtures import assert_logits
from tests.engine.models.test_quantised import logits_of, reference_logits
from tests.engine.models.test_weights import edit_checkpoint
from tests.engine.search.oracles import assert_equals_transformers, beams
from tests.support.checkpoints import FORMATS, compressed, gptq, quantise_model
from tests.support.models import FAMILIES, HYBRIDS, reference_model, write_tiny_model
from tests.support.rig import Rig, assert_same_choices

GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": 1}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
TEXT = "model.language_model."


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrids")
    return {name: write_tiny_model(root / name, eos_ids=(), **FAMILIES[name]) for name in HYBRIDS}


def text(seed, length):
    return random.Random(seed).choices(range(3, 512), k=length)


def add_vision_tower(folder):
    """Rewrites a text model as Qwen publishes it, with a head that predicts a further token."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    config = AutoConfig.for_model(
        model.config.model_type.removesuffix("_text"),
        text_config=model.config.to_dict(),
        vision_config=VISION,
        tie_word_embeddings=model.config.tie_word_embeddings,
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    whole.save_pretrained(folder)
    edit_checkpoint(folder, lambda tensors: tensors.update({"mtp.norm.weight": torch.ones(3)}))
    return whole.eval()


@pytest.mark.parametrize("name", HYBRIDS)
def test_beams(saved, name):
    model = reference_model(saved[name])
    assert_equals_transformers(Rig(saved[name]), model, (), text(0, 70), beams(4, max_tokens=8))


@pytest.mark.parametrize(("name", "tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_a_checkpoint_with_a_vision_tower_gives_its_text_model(tmp_path, name, tied):
    whole = add_vision_tower(write_tiny_model(tmp_path, tie_word_embeddings=tied, **FAMILIES[name]))
    with torch.no_grad():
        expected = whole(torch.arange(3, 23)[None]).logits[0, :-1]
    rig = Rig(tmp_path)
    torch.testing.assert_close(logits_of(rig), expected, atol=2e-4, rtol=0)
    assert rig.model.eos_ids == {whole.config.text_config.eos_token_id}


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_an_empty_config_has_transformers_shapes(tmp_path, model_type):
    ours = read_description(write_config(tmp_path, model_type=model_type))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert weight_bytes(ours, torch.float32) == 4 * model.num_parameters()
    layers = enumerate(model.model.layers)
    assert ours.recurrent.layers == {at for at, layer in layers if hasattr(layer, "linear_attn")}
    assert ours.full_heads.rotary_dim == 2 * len(model.model.rotary_emb.inv_freq)
    assert ours.max_context == model.config.max_position_embeddings
    if ours.experts:
        assert ours.experts.chosen == model.config.num_experts_per_tok


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim"),
        ({"linear_key_head_dim": 96}, "linear_key_head_dim"),
        ({"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ({"linear_num_value_heads": 24}, "linear_num_value_heads"),
        ({"rope_parameters": {"partial_rotary_factor": 1.5}}, "partial_rotary_factor"),
        ({"layer_types": ["linear_attention", "indexed_attention"] * 16}, "indexed_attention"),
    ],
)
def test_shapes_that_the_kernels_lack_are_refused(tmp_path, fields, message):
    with pytest.raises(StartupError, match=message):
        read_description(write_config(tmp_path, model_type="qwen3_5", text_config=fields))


RATES = [f"{TEXT}layers.0.linear_attn.in_proj_{name}" for name in "ab"]


@pytest.mark.parametrize(
    ("family", "name", "config", "kept"),
    [
        ("qwen3_5_moe", "fp8_block", {"modules_to_not_convert": RATES}, r"in_proj_[ab]\."),
        (
            "qwen3_5_moe",
            "gptq",
            gptq(dynamic={"-:.*attn.*": {}, "-:.*shared.*": {}}),
            "attn|shared",
        ),
        # The small projections: skipped and not listed, or rounded like the rest.
        ("qwen3_5", "gptq_reordered", {}, r"in_proj_[ab]\."),
        ("qwen3_5", "awq", {"modules_to_not_convert": [f"{TEXT}layers.1"]}, r"layers\.1"),
        (
            "qwen3_5",
            "compressed_channel",
            compressed("float-quantized", [f"{TEXT}layers.1.mlp.down_proj"], strategy="channel"),
            r"1\.mlp\.down",
        ),
    ],
)
def test_quantised_checkpoints(tmp_path, monkeypatch, family, name, config, kept):
    monkeypatch.setitem(FORMATS, name, (FORMATS[name][0] | config, FORMATS[name][1], kept))
    widths = ["hidden", "intermediate", "moe_intermediate", "shared_expert_intermediate"]
    options = FAMILIES[family] | {f"{width}_size": 128 for width in widths}
    options |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "head_dim": 64}
    options |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_tiny_model(tmp_path / "model", **options)
    add_vision_tower(folder)
    edit_checkpoint(folder, lambda all: [all.pop(key) for key in list(all) if "visual" in key])
    plain, rig = quantise_model(folder, name), Rig(folder)
    assert rig.runner.decoder.network.layers[0].parts[1].down.matrix.kind != "plain"
    assert_logits(rig, plain)


def test_quantising_at_load_leaves_the_rates(saved):
    rig = Rig(saved["qwen3_next"], settings={"quantization": "fp8", "kv_cache_dtype": "fp8"})
    ours = rig.runner.decoder.network.layers[0].parts[0]
    theirs = reference_model(saved["qwen3_next"]).model.layers[0].linear_attn
    assert ours.qkvz.matrix.kind == "fp8" and torch.equal(ours.rates, theirs.in_proj_ba.weight)
    exact = reference_logits(saved["qwen3_next"])
    assert (logits_of(rig) - exact).norm() < 0.3 * exact.norm()


def test_sixteen_bit_logits_are_as_close_as_transformers_own(saved):
    folder, ids = saved["qwen3_5"], torch.tensor([text(0, 100)])
    rig = Rig(folder, dtype=torch.bfloat16, draws=128)
    rig.run(ids[0].tolist(), max_tokens=0, prompt_logprobs=0)
    exact, theirs = (
        reference_model(folder, each)(ids).logits[0, :-1]
        for each in (torch.float32, torch.bfloat16)
    )
    assert (rig.logits[:99] - exact).norm() < 1.1 * (theirs - exact).norm()


def cached_tokens(folder, prompts):
    """Of each prompt in turn, whose answer must be its solo run's."""
    rig, solo, counts = Rig(folder, pages=16, blocks=6), Rig(folder, prefix_caching=False), []
    for prompt in prompts:
        before = rig.cache_manager.cached_tokens
        assert_same_choices(rig.run(prompt, **GREEDY), solo.run(prompt, **GREEDY))
        counts.append(rig.cache_manager.cached_tokens - before)
    return counts


@pytest.mark.parametrize("length", [65, 68, 69, 80])
def test_a_chats_next_turn_starts_from_a_checkpoint(saved, length):
    # The template drops the empty thought that ended each prompt.
    first, thought = text(1, length - 4), text(2, 4)
    second = first + text(3, 48)
    turns = [first + thought, second + thought, second + text(4, 30)]
    hit = (length - 5) // 16 * 16
    assert cached_tokens(saved["qwen3_5"], turns) == [0, hit, hit + 48]


def test_a_common_system_prompt_hits_from_the_third_job(saved):
    prompts = [text(0, 70) + text(job, 40) for job in range(1, 10)]
    assert cached_tokens(saved["qwen3_5"], prompts) == [0, 0] + [64] * 7


def test_a_large_n_runs_in_waves_and_wide_beams_are_refused(saved):
    few, params = Rig(saved["qwen3_5"], pages=16, blocks=3), {"n": 9, "seed": 1, "max_tokens": 5}
    expected = Rig(saved["qwen3_5"]).run(text(0, 40), **params)
    assert_same_choices(few.run(text(0, 40), **params), expected)
    with pytest.raises(RequestError, match=r"beam_width: .* can never fit"):
        few.submit([5, 6], use_beam_search=True, n=2)


def test_the_engine_sizes_and_uses_states(saved):
    with load_engine(EngineConfig(str(saved["qwen3_5"]), device="cpu", max_num_seqs=8)) as engine:
        request = engine.prepare([text(0, 30)], SamplingParams(**GREEDY))
        (found,) = engine.submit(request, stream=False)
    assert_same_choices(found, Rig(saved["qwen3_5"]).run(text(0, 30), **GREEDY))
