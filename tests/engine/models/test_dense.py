"""Gemma, Granite, Phi and Ministral: their checkpoints, published configs and memory."""

import copy
import json
import random

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError, UnknownFamilyError
from prong.engine.execution.budget import choose_dtype, fit_capacity
from prong.engine.models.config.description import read_description
from prong.engine.models.layers.rope import rope_table
from prong.engine.models.network import weight_bytes
from tests.engine.models.published import PUBLISHED
from tests.engine.models.test_description import write_config
from tests.engine.models.test_mixtures import assert_logits
from tests.engine.models.test_quantised import logits_of
from tests.engine.models.test_weights import edit_checkpoint
from tests.engine.search.oracles import assert_equals_transformers, beams
from tests.support.checkpoints import SHAPE, quantise_model
from tests.support.models import FAMILIES, GEMMAS, reference_model, write_tiny_model
from tests.support.rig import Rig

DENSE = [*GEMMAS, "phi3", "phi4_mini", "ministral", "ministral3", "granite4"]
PROMPT = random.Random(0).choices(range(3, 512), k=70)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "image_size": 28, "patch_size": 14}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("dense")
    return {name: write_tiny_model(root / name, eos_ids=(), **FAMILIES[name]) for name in DENSE}


@pytest.mark.parametrize("name", DENSE)
def test_beams_outlast_the_window(saved, name):
    rig, model = Rig(saved[name], prefill_tokens=16), reference_model(saved[name])
    assert_equals_transformers(rig, model, (), PROMPT, beams(3, max_tokens=36))


def add_vision_tower(folder, container):
    model = AutoModelForCausalLM.from_pretrained(folder)
    config = AutoConfig.for_model(
        container,
        text_config=model.config.to_dict(),
        vision_config=None if container == "gemma4_unified" else dict(TOWER),
        tie_word_embeddings=model.config.tie_word_embeddings,
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    whole.save_pretrained(folder)
    return whole.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "container"),
    [
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4"),
        ("gemma4_moe", "gemma4"),
        ("gemma4_unified", "gemma4_unified"),
        ("mistral", "mistral3"),
        ("ministral3", "mistral3"),
    ],
)
def test_a_checkpoint_with_a_vision_tower_gives_its_text_model(tmp_path, name, container):
    whole = add_vision_tower(write_tiny_model(tmp_path, **FAMILIES[name]), container)
    expected = whole(torch.arange(3, 23)[None]).logits[0, :-1]
    torch.testing.assert_close(logits_of(Rig(tmp_path)), expected, atol=2e-4, rtol=0)


def test_ministral_3_in_fp8_as_published(tmp_path):
    def as_published(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name).reshape(())
            tensors[name.replace("weight_scale", "activation_scale")] = torch.tensor(0.1)

    folder = write_tiny_model(tmp_path / "model", **FAMILIES["ministral3"])
    add_vision_tower(folder, "mistral3")
    plain = quantise_model(folder, "compressed_tensor")
    edit_checkpoint(folder, as_published)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = PUBLISHED["Ministral-3-3B"]["quantization_config"]
    rig = Rig(write_config(folder, **config))
    assert rig.runner.decoder.network.layers[0].parts[0].qkv.matrix.kind == "fp8"
    theirs = AutoModelForImageTextToText.from_pretrained(plain).requires_grad_(False)
    expected = theirs(torch.arange(3, 23)[None]).logits[0, :-1]
    torch.testing.assert_close(logits_of(rig), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("name", "layout"), [("phi3", "gptq"), ("gemma4_unified", "w4a16")])
def test_quantised_checkpoints(tmp_path, name, layout):
    folder = write_tiny_model(tmp_path / "model", **FAMILIES[name] | SHAPE)
    plain = quantise_model(folder, layout)
    assert_logits(Rig(folder), plain)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_moe"])
def test_fp8_at_load_and_in_the_cache_stays_close(saved, name):
    exact = logits_of(Rig(saved[name])).clone()
    found = logits_of(Rig(saved[name], settings={"quantization": "fp8", "kv_cache_dtype": "fp8"}))
    assert 0 < (found - exact).norm() < 0.3 * exact.norm()


@pytest.mark.parametrize(
    "search", [{"temperature": 0}, {"n": 3}, {"n": 3, "use_beam_search": True}]
)
def test_longrope_follows_each_sequences_length(saved, search):
    """transformers takes the long factors for a sequence of over 48 tokens."""
    theirs = reference_model(saved["phi4_mini"])
    short, long = (theirs(torch.arange(3, 3 + size)[None]).logits[0, :19] for size in (48, 49))
    assert (short - long).abs().max() > 0.1
    # Two of three choices run at once, and the prompts share pages across the boundary.
    rig = Rig(saved["phi4_mini"], rows=2 + len(search) // 2, draft_tokens=16)
    prompts = [[3, 4, 5, 6] * 13, [3, 4, 5, 6] * 11, [3, 4, 5, 6] * 12, [3, 4, 5, 6] * 15]
    params = {"max_tokens": 9, "ignore_eos": True, "logprobs": 0, "seed": 1} | search
    for prompt, choices in zip(
        prompts, rig.run_together([(p, params) for p in prompts]), strict=True
    ):
        for choice in choices:
            assert len(choice.token_ids) == 9
            for at, (token, found, _) in enumerate(choice.logprobs):
                logits = theirs(torch.tensor([prompt + choice.token_ids[:at]])).logits[0, -1]
                assert found == pytest.approx(logits.log_softmax(0)[token].item(), abs=3e-4)


EMPTY = [
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "gemma4_unified_text",
    "phi3",
    "ministral3",
    "granite",
]


@pytest.mark.parametrize("name", [*PUBLISHED, *EMPTY])
def test_configs_as_published_and_as_saved_again(tmp_path, name):
    ours = read_description(write_config(tmp_path, **PUBLISHED.get(name, {"model_type": name})))
    whole = AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModel.from_config(copy.deepcopy(whole.get_text_config()))
    config, layers = model.config, model.layers
    stored = sum(map(torch.numel, model.state_dict().values()))
    stored += 0 if config.tie_word_embeddings else model.embed_tokens.weight.numel()
    if not ours.quantisation.rules:
        assert weight_bytes(ours, torch.bfloat16) == 2 * stored
    assert ours.max_context == config.max_position_embeddings
    assert ours.score_cap == (getattr(config, "attn_logit_softcapping", None) or 0)
    assert ours.logit_cap == (getattr(config, "final_logit_softcapping", None) or 0)
    assert ours.norm_eps == config.rms_norm_eps
    rotary, positions = type(model.rotary_emb)(config), torch.tensor([[1, 50, 4999]])
    for index in (0, len(layers) - 1):
        theirs, window = layers[index].self_attn, ours.windows[index]
        shape = ours.head_shape(window)
        assert (ours.score_scale or shape.head_dim**-0.5) == theirs.scaling
        assert ours.heads // shape.kv_heads == theirs.num_key_value_groups
        kind = [config.layer_types[index]] if ours.traits.rope_by_layer_type else []
        turns = rotary(torch.zeros(1), positions, *kind)
        expected = torch.cat([each[0, :, : shape.rotary_dim // 2] for each in turns], 1)
        found = rope_table(shape, 5000)[shape.rope.short_context + positions[0]]
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    common = getattr(config, "sliding_window", None)
    windows = [getattr(each.self_attn, "sliding_window", common) for each in layers]
    assert list(ours.windows) == [window or 0 for window in windows]
    whole.save_pretrained(tmp_path)
    assert read_description(tmp_path) == ours


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"sliding_window": None}, "sliding_window"),
        ("gemma3_text", {"hidden_activation": "relu"}, "relu"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 26}, "num_kv_shared_layers"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"per_layer_config": {"05": {"head_dim": 64}}}, "per_layer_config"),
        ("gemma4_text", {"global_head_dim": 1024}, "head_dim 1024"),
        ("gemma4_text", {"enable_moe_block": True, "num_experts": 4}, "top_k_experts"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1.0]}}, "48 numbers"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [0] * 48}}, "short_factor"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, model_type, fields, named):
    with pytest.raises(StartupError, match=f"(?<!/){named}(?!.*/)"):
        read_description(write_config(tmp_path, model_type=model_type, **fields))


def test_granite_on_its_real_weights():
    name = "ibm-granite/granite-4.0-350m"
    rig = Rig(name, pages=8, rows=2, context=64)
    prompt = rig.tokenizer.encode("Quartz is one of the most common")
    (choice,) = rig.run(prompt, temperature=0, max_tokens=8, logprobs=3)
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    exact = theirs(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1]
    assert choice.token_ids == exact.argmax(1).tolist()
    found = torch.tensor([[logprob for _, logprob in each.top] for each in choice.logprobs])
    torch.testing.assert_close(found, exact.log_softmax(1).topk(3).values, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "fields",
    [
        {"layer_types": ["mamba", "attention"]},
        {"layer_types": None},
        {"num_local_experts": 4},
        {"position_embedding_type": "nope"},
    ],
)
def test_other_granites_are_left_to_the_fallback(tmp_path, fields):
    write_config(tmp_path, model_type="granitemoehybrid", **FAMILIES["granite4"] | fields)
    with pytest.raises(UnknownFamilyError):
        read_description(tmp_path)


def test_gemmas_tokenizer_keeps_a_leading_space(tmp_path):
    path = write_tiny_model(tmp_path, tokenizer="sentencepiece", **FAMILIES["gemma3"])
    settings = json.loads((path / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "GemmaTokenizer", "pad_token": "<unk>", "mask_token": "<unk>"}
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs = AutoTokenizer.from_pretrained(path)
    (space,) = theirs.encode(" ", add_special_tokens=False)
    (choice,) = Rig(path).run([1], max_tokens=2, allowed_token_ids=[space])
    assert choice.text == theirs.decode([space] * 2) == "  "


def test_gemma_never_runs_in_float16(tmp_path):
    model = read_description(write_config(tmp_path, model_type="gemma3", torch_dtype="float16"))
    assert choose_dtype(EngineConfig(""), model, torch.device("cuda")) == torch.bfloat16
    with pytest.raises(StartupError, match="DTYPE is float16"):
        choose_dtype(EngineConfig("", dtype="float16"), model, torch.device("cuda"))


def test_a_window_as_long_as_the_context_needs_no_side_cache(saved):
    rig = Rig(saved["gemma4"], context=20)
    assert rig.runner.decoder.cache.side_table is None
    expected = reference_model(saved["gemma4"])(torch.arange(3, 23)[None]).logits[0, :-1]
    torch.testing.assert_close(logits_of(rig), expected, atol=2e-4, rtol=0)
    config = EngineConfig("", max_model_len=20)
    assert not fit_capacity(config, rig.model, torch.float32, True, 10**9).block_pages
