"""Models that the decoder does not know give transformers' answers on the paged cache."""

import logging
import random

import pytest
import torch

from tests.engine.fallback.tiny_models import (
    assert_logprobs,
    run_together,
    save_random,
    start,
    tiny_config,
)
from tests.engine.search.oracles import assert_ranking, beams, transformers_beams
from tests.support.models import reference_model
from tests.support.rig import assert_same_choices

GPT2, GPT2_EOS = "openai-community/gpt2", [50256]
GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": 3, "ignore_eos": True}
GROUPED = {"num_key_value_heads": 2}
ARCHITECTURES = {
    # Heads of 10 are padded.
    "gpt_neox": {"hidden_size": 40},
    "olmo2": GROUPED,
    # With experts, so not the Granite that the decoder knows.
    "granitemoehybrid": GROUPED | {
        "attention_multiplier": 0.6, "logits_scaling": 0.5, "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope", "shared_intermediate_size": 32,
    },
    "cohere": GROUPED | {"logit_scale": 2.0},
    "starcoder2": GROUPED | {"sliding_window": 12},
    # Its head calls the body's decoder, and not the body.
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "pad_token_id": 1},
    "nanochat": GROUPED | {"final_logit_softcapping": 2.0},
    # Experts, and values that are narrower than the keys.
    "deepseek_v3": {
        "num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16, "v_head_dim": 12, "first_k_dense_replace": 1, "n_group": 1,
        "topk_group": 1, "n_routed_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
}  # fmt: skip


def prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(3, 512), k=length) for length in lengths]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    return folder, save_random(folder, tiny_config("starcoder2", **ARCHITECTURES["starcoder2"]))


def test_gpt2_greedy_tokens_and_beams(caplog):
    model, params = reference_model(GPT2), beams(3, max_tokens=6)
    with caplog.at_level(logging.WARNING), start(GPT2) as engine:
        texts = ["The capital of France is", "One, two, three. One, two, three. One, two,"]
        first, second = map(engine.tokenizer.encode, texts)
        *greedy, found = run_together(engine, [(first, GREEDY), (second, GREEDY), (first, params)])
        assert engine.max_model_len == 1008
    assert caplog.text.count("outside the bit-exact promise") == 1
    for prompt, (choice,) in zip((first, second), greedy, strict=True):
        answer = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        assert choice.token_ids == answer[0, len(prompt) :].tolist()
    assert_ranking(found, transformers_beams(model, engine.tokenizer, GPT2_EOS, first, params))


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_batched_chunked_and_on_a_cache_hit(tmp_path, model_type):
    model = save_random(tmp_path, tiny_config(model_type, **ARCHITECTURES[model_type]))
    batch = prompts(50, 7, 33)
    with start(tmp_path) as engine:
        for each in (batch, [batch[0][:40] + batch[1]]):
            answers = run_together(engine, [(prompt, GREEDY) for prompt in each])
            for prompt, (choice,) in zip(each, answers, strict=True):
                assert_logprobs(model, prompt, choice)
        assert engine.stats().cached_prompt_tokens == 32


def test_forks_survive_preemption(windowed):
    folder, model = windowed
    params = GREEDY | {"temperature": 1.0, "n": 2, "seed": 1, "max_tokens": 40}
    batch = prompts(20, 21, 22)
    with start(folder, kv_cache_tokens=160) as engine:
        answers = run_together(engine, [(prompt, params) for prompt in batch])
        assert engine.stats().preemptions
    for prompt, (one, other) in zip(batch, answers, strict=True):
        assert one.token_ids != other.token_ids
        assert_logprobs(model, prompt, one)
        assert_logprobs(model, prompt, other)


def test_drafts_are_checked(windowed):
    folder, model = windowed
    prompt = [5, 6] * 8
    with start(folder) as engine:
        params = GREEDY | {"allowed_token_ids": [5, 6], "max_tokens": 40}
        ((choice,),) = run_together(engine, [(prompt, params)])
        assert engine.stats().accepted_tokens
    assert_logprobs(model, prompt, choice)


def test_a_prompt_is_scored_in_several_runs(tmp_path):
    model = save_random(tmp_path, tiny_config("olmo2", max_position_embeddings=512))
    (prompt,) = prompts(300)
    with start(tmp_path, max_num_batched_tokens=512) as engine:
        ((choice,),) = run_together(engine, [(prompt, {"max_tokens": 0, "prompt_logprobs": 0})])
    ids = torch.tensor(prompt)
    exact = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    found = torch.tensor([each.logprob for each in choice.prompt_logprobs[1:]])
    torch.testing.assert_close(found, exact, atol=2e-4, rtol=0)


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8"}])
def test_fewer_bits_stay_close(windowed, settings):
    folder, model = windowed
    (prompt,) = prompts(30)
    with start(folder, **settings) as engine:
        ((choice,),) = run_together(engine, [(prompt, GREEDY)])
    assert_logprobs(model, prompt, choice, tolerance=0.2)


@pytest.mark.gpu
def test_the_kernels_agree_with_their_twins(windowed):
    jobs, answers = [(prompt, GREEDY | {"max_tokens": 4}) for prompt in prompts(15, 30)], []
    for device in ("cuda", "cpu"):
        with start(windowed[0], device=device) as engine:
            answers.append(run_together(engine, jobs))
    for found, expected in zip(*answers, strict=True):
        assert_same_choices(found, expected)
