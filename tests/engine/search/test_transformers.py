"""Ids and scores equal those of `generate(num_beams=...)`."""

import random

import pytest

from tests.engine.search.oracles import assert_equals_transformers, beams
from tests.support.models import SMOL, reference_model, write_tiny_model
from tests.support.rig import Rig

SMOL_EOS = [2]
PERIOD, COMMA, NEWLINE, THE = 30, 28, 198, 260
ENDINGS = {
    "one": {},
    "several": {"stop_token_ids": (PERIOD, COMMA, NEWLINE)},
    "none": {"ignore_eos": True},
}
CONTROLS = [
    {"repetition_penalty": 1.4, "top_p": 0.8},
    {"no_repeat_ngram_size": 2, "min_tokens": 3},
    {"bad_words": ("Paris", "capital of"), "top_k": 5},
    {"logit_bias": {THE: -3.0, PERIOD: 1.5}, "min_p": 0.05},
    {},
]
# Soon answered, so that EOS is among the candidates.
QUESTION = "<|im_start|>user\nThe capital of France? One word.<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("mode", range(3))
@pytest.mark.parametrize("ending", range(3))
def test_smollm2(smol, mode, ending):
    """An orthogonal array: any two of width, penalty, mode and ending meet in all nine ways."""
    params = beams(
        [2, 3, 6][(mode + ending) % 3],
        max_tokens=9,
        length_penalty=[0.0, 1.0, 2.0][(mode + 2 * ending) % 3],
        early_stopping=[False, True, "never"][mode],
        **list(ENDINGS.values())[ending],
        **CONTROLS[(3 * mode + ending) % len(CONTROLS)],
    )
    prompt = smol.tokenizer.encode(QUESTION)
    assert_equals_transformers(smol, reference_model(SMOL), SMOL_EOS, prompt, params)


def random_params(rng, likely_ids, words):
    controls = {
        "repetition_penalty": rng.choice([0.7, 1.3, 2.0]),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "bad_words": tuple(rng.sample(words, 2)),
        "min_tokens": rng.randint(1, 5),
        "logit_bias": {token: rng.uniform(-2, 2) for token in rng.sample(likely_ids, 2)},
        "stop_token_ids": tuple(rng.sample(likely_ids, 2)),
        "ignore_eos": True,
        "top_k": rng.randint(4, 12),
        "top_p": rng.uniform(0.8, 0.99),
        "min_p": rng.uniform(0.005, 0.05),
    }
    return beams(
        rng.choice([2, 3, 5, 8]),
        max_tokens=rng.randint(5, 12),
        length_penalty=rng.choice([-1.0, 0.0, 0.6, 1.0, 2.0]),
        early_stopping=rng.choice([False, True, "never"]),
        **{name: value for name, value in controls.items() if rng.random() < 0.25},
    )


@pytest.mark.parametrize("eos_ids", [[], [2], [2, 300, 301, 302, 303, 304]], ids=len)
def test_a_seeded_sweep_on_tiny_models(tmp_path, eos_ids):
    folder = write_tiny_model(tmp_path, eos_ids=eos_ids)
    rig, model, rng = Rig(folder), reference_model(folder), random.Random(len(eos_ids))
    for _ in range(40):
        # A random model would seldom end, or repeat itself, unless a few ids were favoured.
        likely = [2, 300, 301, *rig.tokenizer.encode(" the lazy dog sleeps")]
        params = random_params(rng, likely, ["the lazy", "dog", "lazy dog", "sleeps"])
        favour = {token: rng.uniform(3, 6) for token in likely}
        params["logit_bias"] = favour | params.get("logit_bias", {})
        prompt = [rng.randrange(310, 512) for _ in range(rng.randint(1, 40))]
        assert_equals_transformers(rig, model, eos_ids, prompt, params)
