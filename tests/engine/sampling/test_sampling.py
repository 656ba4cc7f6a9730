import itertools
import math
import weakref
from collections import Counter

import pytest
import torch

from prong.engine.config import EngineConfig
from prong.engine.errors import BrokenLogitsError, RequestError
from prong.engine.request import SamplingParams, Structure
from prong.service.startup import load_engine
from tests.support.models import reference_model, write_tiny_model
from tests.support.rig import Rig, assert_same_choices, choices

PROMPT = [40, 41, 42, 43, 44]


def next_logits(model, tokens):
    return reference_model(model)(torch.tensor([tokens])).logits[0, -1].double()


def assert_fits(counts, odds):
    """Pearson's test, five standard deviations out, with rare outcomes pooled."""
    assert all(odds[outcome] > 0 for outcome in counts)
    total = counts.total()
    common = [outcome for outcome, p in odds.items() if p * total >= 5]
    cells = [(counts[outcome], odds[outcome] * total) for outcome in common]
    rest = [total - sum(column) for column in zip(*cells, strict=True)]
    cells += [rest] * (rest[1] > 1)
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    assert len(cells) > 3 and statistic < len(cells) + 5 * math.sqrt(2 * len(cells))


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1.0},
        {"temperature": 0.7, "top_k": 12},
        {"temperature": 1.5, "top_p": 0.4},
        {"temperature": 1.2, "min_p": 0.05, "top_k": 30, "top_p": 0.9},
    ],
)
def test_frequencies_match_the_exact_distribution(tiny, params):
    odds, ids = (next_logits(tiny, PROMPT) / params["temperature"]).softmax(0).sort(descending=True)
    odds[odds < params.get("min_p", 0) * odds[0]] = 0
    odds[params.get("top_k", 512) :] = 0
    odds[odds.cumsum(0) - odds >= params.get("top_p", 1) * odds.sum()] = 0
    rig = Rig(tiny, rows=512, pages=1024, draws=256)
    drawn = [rig.run(PROMPT, n=1024, max_tokens=1, seed=seed, **params) for seed in range(4)]
    counts = Counter(choice.token_ids[0] for choice in itertools.chain(*drawn))
    assert_fits(counts, dict(zip(ids.tolist(), (odds / odds.sum()).tolist(), strict=True)))


def test_noise_is_independent_between_positions_choices_and_seeds(tiny):
    allowed = [10, 11, 12, 13]
    rig = Rig(tiny, rows=512, pages=1024, draws=256)
    params = {"n": 1024, "max_tokens": 2, "temperature": 1e9, "allowed_token_ids": allowed}
    first, second = ([c.token_ids for c in rig.run(PROMPT, seed=s, **params)] for s in (7, 8))
    even = dict.fromkeys(itertools.product(allowed, repeat=2), 1 / 16)
    assert_fits(Counter(map(tuple, first + second)), even)
    for others in (first[1:], second, second[1:], [[0], *second]):
        pairs = [(a[0], b[0]) for a, b in zip(first, others, strict=False) if b[0]]
        assert_fits(Counter(pairs), even)


def test_a_choice_depends_on_its_seed_and_index_alone(tiny):
    few = Rig(tiny).run(PROMPT, n=2, seed=2**63 - 1, max_tokens=20)
    in_waves = Rig(tiny, rows=4).run(PROMPT, n=9, seed=2**63 - 1, max_tokens=20)
    assert_same_choices(in_waves[:2], few)
    assert len({choice.text for choice in in_waves}) == 9


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_the_prompt_is_prefilled_once_for_all_waves(tiny, monkeypatch, prefix_caching):
    rig, tokens = Rig(tiny, rows=5, prefix_caching=prefix_caching), []
    forward = rig.runner.forward
    monkeypatch.setattr(rig.runner, "forward", lambda p: (tokens.extend(p.token_ids), forward(p)))
    rig.run(list(range(3, 203)), n=12, max_tokens=3, ignore_eos=True)
    assert len(tokens) == 199 + 12 * 3


@pytest.mark.parametrize("length_penalty", [0, 1])
def test_best_of_returns_the_best_of_those_sampled(tiny, length_penalty):
    params = {"seed": 3, "max_tokens": 12, "logprobs": 0, "logit_bias": {2: 5.0}}
    every = Rig(tiny).run(PROMPT, n=10, **params)
    assert len({choice.output_tokens for choice in every}) > 2
    scores = {
        sum(each.logprob for each in choice.logprobs) / choice.output_tokens**length_penalty: choice
        for choice in every
    }
    best = Rig(tiny).run(
        PROMPT, n=3, best_of=10, length_penalty=length_penalty, stream=True, **params
    )
    ranked = sorted(scores, reverse=True)[:3]
    assert [choice.token_ids for choice in best] == [scores[score].token_ids for score in ranked]
    assert [choice.score for choice in best] == pytest.approx(ranked)
    assert [choice.index for choice in best] == [0, 1, 2]


def test_frequency_and_presence_count_this_choices_output_only(tiny):
    allowed, output = [40, 41, 42], []
    for _ in range(15):
        logits = next_logits(tiny, PROMPT + output)
        output.append(
            max(allowed, key=lambda t: logits[t] - 0.6 * output.count(t) - int(t in output))
        )
    penalties = {"frequency_penalty": 0.6, "presence_penalty": 1.0}
    found = Rig(tiny).run(
        PROMPT, n=2, temperature=0, max_tokens=15, allowed_token_ids=allowed, **penalties
    )
    assert [choice.token_ids for choice in found] == [output, output]


@pytest.mark.parametrize("eos_ids", [(), (2,), (2, 30, 31)])
def test_min_tokens_masks_every_end_for_each_job_in_a_batch(tmp_path, eos_ids):
    rig = Rig(write_tiny_model(tmp_path, eos_ids=eos_ids), draft_tokens=32)
    eager_to_end = {
        "n": 3,
        "logit_bias": dict.fromkeys([*eos_ids, 99], 60.0),
        "stop_token_ids": (99,),
        "skip_special_tokens": False,
        "seed": 0,
    }
    minimums = [0, 1, 7, 20]
    answers = rig.run_together([(PROMPT, {"min_tokens": m, **eager_to_end}) for m in minimums])
    for minimum, answer in zip(minimums, answers, strict=True):
        for choice in answer:
            assert (choice.output_tokens, choice.finish_reason) == (minimum + 1, "stop")
            assert choice.stop_reason == (99 if choice.token_ids[-1] == 99 else None)
            assert choice.text == rig.tokenizer.decode(choice.token_ids[:-1])


def test_ends(tiny):
    rig = Rig(tiny)
    (letter,) = rig.tokenizer.encode("x")

    def say(token, **params):
        (choice,) = rig.run(PROMPT, allowed_token_ids=(token,), **{"max_tokens": 5, **params})
        return choice.text, choice.output_tokens, choice.finish_reason, choice.stop_reason

    assert say(2) == ("", 1, "stop", None)
    assert say(2, ignore_eos=True) == ("", 5, "length", None)
    assert say(2, ignore_eos=True, stop_token_ids=(2,)) == ("", 1, "stop", 2)
    assert say(2, ignore_eos=True, stop=("<|im_end|>",)) == ("", 1, "stop", "<|im_end|>")
    assert say(letter, stop_token_ids=(letter,)) == ("", 1, "stop", letter)
    assert say(letter, stop_token_ids=(letter,), include_stop_str_in_output=True)[0] == "x"
    assert say(letter, stop=("xxxxx",)) == ("", 5, "stop", "xxxxx")
    assert say(letter, stop=("xxxxxx",)) == ("xxxxx", 5, "length", None)
    assert say(letter, stop=("xx",), min_tokens=3) == ("xx", 4, "stop", "xx")
    assert say(letter, max_tokens=0) == ("", 0, "length", None)


def test_bad_words_are_never_completed(tiny):
    rig = Rig(tiny)
    letters = [rig.tokenizer.encode(letter)[0] for letter in "qzj"]
    params = {"n": 8, "max_tokens": 40, "seed": 0, "temperature": 9, "allowed_token_ids": letters}
    said = [choice.text for choice in rig.run(PROMPT, bad_words=("qz", "j"), **params)]
    assert {text[i : i + 2] for text in said for i in range(39)} == {"qq", "zq", "zz"}


def test_the_context_clips_and_refuses(tiny):
    rig = Rig(tiny, context=64)
    assert rig.run([7] * 60, max_tokens=None, ignore_eos=True)[0].output_tokens == 4
    full = rig.run([7] * 64, n=2, prompt_logprobs=1, stream=True)
    assert [(c.text, c.finish_reason, len(c.prompt_logprobs)) for c in full] == [
        ("", "length", 64)
    ] * 2
    with pytest.raises(RequestError, match=r"prompt: .* is 64 tokens.* with 65 tokens"):
        rig.submit([7] * 65)
    truncated = rig.run([9] * 90 + PROMPT, truncate_prompt_tokens=5, temperature=0)
    assert_same_choices(truncated, rig.run(PROMPT, temperature=0))


@pytest.mark.parametrize(
    ("prompt", "params", "field"),
    [
        ([], {}, "prompt"),
        ([512], {}, "prompt"),
        ([-1], {}, "prompt"),
        (PROMPT, {"logit_bias": {512: 1.0}}, "logit_bias"),
        (PROMPT, {"allowed_token_ids": (2**40,)}, "allowed_token_ids"),
        (PROMPT, {"stop_token_ids": (600,)}, "stop_token_ids"),
        (PROMPT, {"logprobs": 21}, "logprobs"),
    ],
)
def test_what_the_model_cannot_take_is_refused(tiny, prompt, params, field):
    with pytest.raises(RequestError, match=f"^{field}: "):
        Rig(tiny).submit(prompt, **params)


def test_the_models_defaults_yield_to_the_jobs(tmp_path):
    folder = write_tiny_model(tmp_path)
    (folder / "generation_config.json").write_text('{"top_k": 1, "temperature": 5}')
    rig = Rig(folder)
    assert len({choice.text for choice in rig.run(PROMPT, n=4, max_tokens=8)}) == 1
    assert len({choice.text for choice in rig.run(PROMPT, n=4, max_tokens=8, top_k=0, seed=0)}) == 4


def test_prompt_logprobs_are_whole_after_a_cache_hit_and_in_chunks(tiny):
    prompt, rig = list(range(3, 103)), Rig(tiny, prefill_tokens=41)
    rig.run(prompt, max_tokens=1)
    exact = reference_model(tiny)(torch.tensor([prompt])).logits[0].log_softmax(1)
    for choice in rig.run(prompt, n=2, max_tokens=2, prompt_logprobs=2):
        first, *rest = choice.prompt_logprobs
        assert first is None and [each.token_id for each in rest] == prompt[1:]
        assert [each.logprob for each in rest] == pytest.approx(
            exact[range(99), prompt[1:]].tolist(), abs=1e-4
        )
        assert [each.top[0][0] for each in rest] == exact[:-1].argmax(1).tolist()


def test_a_job_with_nothing_left_to_say_fails_alone(tiny):
    impossible = {"allowed_token_ids": (5, 6), "no_repeat_ngram_size": 1}
    failed, fine = Rig(tiny).run_together([(PROMPT, impossible), (PROMPT, {"seed": 1})])
    assert failed.startswith("sampling_params: no token is left")
    assert_same_choices(fine, Rig(tiny).run(PROMPT, seed=1))


def test_nan_fails_its_own_job_and_leaves_the_prefix_cache_clean(tiny):
    rig, common = Rig(tiny), list(range(3, 60))
    rig.runner.decoder.network.embedding[400] = torch.nan
    params = {"temperature": 0, "max_tokens": 5}
    neighbour = rig.submit(PROMPT, **params)
    with pytest.raises(BrokenLogitsError, match=r"^worker: the model's logits are not finite"):
        rig.run([*common, 400, 61], **params)
    assert_same_choices(choices(neighbour), Rig(tiny).run(PROMPT, **params))
    assert_same_choices(rig.run(common, **params), Rig(tiny).run(common, **params))


def test_best_of_ranks_even_when_all_are_returned(tiny):
    ranked = Rig(tiny).run(PROMPT, n=4, best_of=4, max_tokens=4, seed=1, stream=True)
    scores = [choice.score for choice in ranked]
    assert len(set(scores)) == 4 and scores == sorted(scores, reverse=True)
    one = {"best_of": 1, "max_tokens": 4, "seed": 1}
    streamed = Rig(tiny).run(PROMPT, stream=True, **one)
    assert streamed[0].score < 0
    assert_same_choices(streamed, Rig(tiny).run(PROMPT, **one))


def test_beams_with_no_room_give_one_empty_result(tiny):
    rig, beams = Rig(tiny, context=64), {"use_beam_search": True, "n": 2}
    assert [(c.text, c.score) for c in rig.run([7] * 64, **beams)] == [("", 0)]
    with pytest.raises(RequestError, match=r"^force_words: the prompt and max_tokens leave"):
        rig.submit([7] * 64, force_words=(("a",),), **beams)


def test_a_structure_after_half_a_character_is_still_whole(tiny):
    rig = Rig(tiny)
    prompt = rig.tokenizer.encode("x \U0001f9ec")[:-1]
    assert rig.tokenizer.decode(prompt).endswith("\ufffd")
    (choice,) = rig.run(prompt, structure=Structure("choice", ("yes", "no")))
    assert choice.text in ("yes", "no")


def test_closing_an_engine_frees_its_cache(tiny):
    with load_engine(EngineConfig(str(tiny), kv_cache_tokens=256)) as engine:
        cache = weakref.ref(engine._stepper.runner.decoder.cache)
        list(engine.submit(engine.prepare([PROMPT], SamplingParams(max_tokens=3)), False))
    assert cache() is None and engine.stats().generated_tokens > 0
