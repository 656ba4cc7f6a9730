"""Adapters that peft wrote give peft's logits and greedy tokens."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from prong import LLM
from prong.engine.errors import StartupError
from tests.engine.models import test_dense, test_hybrids
from tests.support.adapters import with_adapters, write_adapter
from tests.support.checkpoints import SHAPE, quantise_model
from tests.support.models import FAMILIES, SMOL, write_tiny_model
from tests.support.rig import Rig

PROMPT = random.Random(0).choices(range(3, 512), k=24)
ATTENTION = r".*self_attn\.[qkvo]_proj"
MIXERS = rf"{ATTENTION}|.*linear_attn\.\w+_proj\w*"
PATTERNS = {
    "rank_pattern": {"k_proj": 20, r"layers\.1\.mlp\.up_proj": 3, r"^model.layers.0.mlp.*": 33},
    "alpha_pattern": {"v_proj": 40, r"layers\.0\.mlp\.gate_proj": 2.5},
}
CASES = {
    **dict.fromkeys(("llama_bias", "phi3", "granite4", "gemma4", "qwen3_5"), ()),
    "qwen3": {"use_rslora": True},
    "qwen2": PATTERNS,
    "mistral": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    **{name: {"target_modules": ATTENTION} for name in ("mixtral", "qwen3_moe", "gpt_oss")},
    "qwen3_next": {"target_modules": MIXERS},
    "qwen3_5_moe": {"target_modules": rf"{MIXERS}|.*shared_expert\.\w+_proj"},
    "gemma4_moe": {"target_modules": rf"{ATTENTION}|.*mlp\.\w+_proj"},
}


def adapted(base, folder, loader=AutoModelForCausalLM, **options):
    """peft's model, with a new random adapter that is saved in `folder`."""
    import peft

    usual = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False}
    model = loader.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | options))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval().requires_grad_(False)


def assert_equals_peft(rig, theirs, adapter):
    [choice] = rig.run(PROMPT, max_tokens=5, temperature=0, ignore_eos=True, adapter=adapter)
    tokens = PROMPT + list(choice.token_ids)
    expected = theirs(input_ids=torch.tensor([tokens])).logits[0, :-1]
    assert expected[len(PROMPT) - 1 :].argmax(1).tolist() == list(choice.token_ids)
    rig.run(tokens, max_tokens=0, prompt_logprobs=0, adapter=adapter)
    torch.testing.assert_close(rig.logits[: len(expected)], expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_model_chosen_by_a_job_and_merged(tmp_path, name):
    base, folder = write_tiny_model(tmp_path / "base", **FAMILIES[name]), tmp_path / "adapter"
    theirs = adapted(base, folder, **dict(CASES[name]))
    rig = Rig(base, equip=with_adapters(base, {"a": str(folder)}))
    assert_equals_peft(rig, theirs, "a")
    with theirs.disable_adapter():
        assert_equals_peft(rig, theirs, None)
    merged = Rig(base, equip=with_adapters(folder, {}))
    assert merged.runner.adapter_slots is None
    assert_equals_peft(merged, theirs, None)


@pytest.mark.parametrize("form", ["fp8_block", "gptq_reordered", None])
def test_an_adapter_as_the_model_with_another_on_top(tmp_path, form):
    """Over quantised weights, the first is not merged."""
    import peft

    base = write_tiny_model(tmp_path / "base", "qwen2", **SHAPE)
    plain, own = quantise_model(base, form) if form else base, tmp_path / "own"
    more = write_adapter(base, tmp_path / "more", 12, targets="self_attn")
    theirs = adapted(plain, own)
    assert_equals_peft(Rig(base, equip=with_adapters(base, {"a": str(own)})), theirs, "a")
    rig = Rig(base, equip=with_adapters(own, {"more": str(more)}, slots=1))
    assert_equals_peft(rig, theirs, None)
    both = peft.PeftModel.from_pretrained(theirs.merge_and_unload(), more).requires_grad_(False)
    assert_equals_peft(rig, both, "more")


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_all_linear_on_a_checkpoint_with_a_vision_tower(tmp_path, name):
    base, folder = write_tiny_model(tmp_path / "base", **FAMILIES[name]), tmp_path / "adapter"
    if name == "gemma3":
        test_dense.add_vision_tower(base, name)
    else:
        test_hybrids.add_vision_tower(base)
    theirs, modules = adapted(base, folder, AutoModelForImageTextToText), {"a": str(folder)}
    with pytest.raises(StartupError, match=r"the adapter a: .* vision tower .*LANGUAGE_MODEL_ONLY"):
        Rig(base, equip=with_adapters(base, modules))
    rig = Rig(base, equip=with_adapters(base, modules, language_model_only=True))
    assert_equals_peft(rig, theirs, "a")

    # As training on text alone leaves it.
    for key, weight in theirs.named_parameters():
        if "lora_B" in key and "language_model" not in key:
            weight.zero_()
    theirs.save_pretrained(folder, save_embedding_layers=False)
    assert_equals_peft(Rig(base, equip=with_adapters(base, modules)), theirs, "a")


@pytest.mark.parametrize(
    ("name", "options", "problem"),
    [
        ("llama", {"use_dora": True}, r"use_dora \(DoRA\)"),
        ("llama", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, r"the output head \(lm_head\)"),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}, "the embeddings"),
        ("llama_bias", {"lora_bias": True}, "lora_bias"),
        ("llama_bias", {"bias": "lora_only"}, r"a bias \(model\.layers"),
        ("llama", {"init_lora_weights": "pissa"}, "'pissa' also changes the base's weights"),
        ("llama", {"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ("qwen3_moe", {"target_parameters": ["mlp.experts.down_proj"]}, "routed experts"),
        ("qwen3_next", {"target_modules": ["shared_expert_gate"]}, "a router"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_applied_in_full_is_refused(tmp_path, name, options, problem):
    base, folder = write_tiny_model(tmp_path / "base", **FAMILIES[name]), tmp_path / "adapter"
    adapted(base, folder, **options)
    with pytest.raises(StartupError, match=f"^the adapter mine: .*{problem}"):
        Rig(base, equip=with_adapters(base, {"mine": str(folder)}))


def test_real_weights(tmp_path):
    theirs = adapted(SMOL, tmp_path, r=16, lora_alpha=4)
    with LLM(SMOL, device="cpu", kv_cache_tokens=512, lora_modules={"a": tmp_path}) as llm:
        prompt = llm.engine.tokenizer.encode("The capital of France is")
        fields = {"max_tokens": 4, "temperature": 0, "logprobs": 20, "return_token_ids": True}
        [choice] = llm.generate(prompt, model="a", **fields)
    tokens = torch.tensor([prompt + choice["token_ids"]])

    def logprobs():
        return theirs(input_ids=tokens).logits[0, len(prompt) - 1 : -1].log_softmax(1)

    expected = logprobs()
    assert expected.argmax(1).tolist() == choice["token_ids"]
    found = torch.tensor([[top["logprob"] for top in row["top"]] for row in choice["logprobs"]])
    torch.testing.assert_close(found, expected.topk(20).values, atol=3e-4, rtol=0)
    with theirs.disable_adapter():
        assert (logprobs() - expected).abs().max() > 1
