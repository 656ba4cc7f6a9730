"""No drafter changes an answer, and each drafts what it would if it ran alone."""

import random

import pytest
import torch

from prong.engine.request import Structure
from tests.support.drafters import drafter_settings
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.rig import Rig, assert_same_choices

CASES = [
    *(
        (kind, family)
        for kind in ("model", "eagle3")
        for family in ("llama", "gemma4_unified", "qwen3_5")
    ),
    ("mtp", "qwen3_5"),
    ("mtp", "qwen3_next"),
]
JOB = {"max_tokens": 50, "ignore_eos": True, "logprobs": 1, "seed": 3}
# A random head is right only where few tokens are allowed.
FEW = {"allowed_token_ids": (7, 8, 9), "temperature": 3.0}
OPTIONS = [
    FEW,
    FEW | {"n": 3, "frequency_penalty": 0.1, "top_p": 0.9},
    {"temperature": 0, "repetition_penalty": 1.2, "prompt_logprobs": 0},
    {"structure": Structure("regex", "([ab]{2} ){3,14}"), "temperature": 2.0, "n": 2},
    {"use_beam_search": True, "n": 2, "max_tokens": 6},
]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, tmp_path_factory):
    (kind, family), folder = request.param, tmp_path_factory.mktemp("drafting")
    model, rng = write_tiny_model(folder / "model", **FAMILIES[family]), random.Random(0)
    common = rng.choices(range(3, 512), k=35)
    jobs = [
        (common + rng.choices(range(3, 512), k=rng.randint(1, 20)), JOB | each) for each in OPTIONS
    ]
    expected = Rig(model, dtype=torch.float64, prefix_caching=False).run_together(jobs)
    return model, drafter_settings(kind, model, folder / "drafter"), jobs, expected


@pytest.mark.parametrize(("overlaps", "is_tight"), [(True, False), (True, True), (False, True)])
def test_any_lengths_in_any_cache(case, overlaps, is_tight):
    (model, settings, jobs, expected), rng = case, random.Random(is_tight)
    rig = Rig(
        model, dtype=torch.float64, settings=settings, overlaps=overlaps,
        draft_tokens=40 * is_tight, prefill_tokens=30 if is_tight else 256,
        draft_length=lambda: rng.choice([0, 1, 3, 3, 7]),
    )  # fmt: skip
    answered = rig.run_squeezed(jobs) if is_tight else rig.run_together(jobs)
    for found, answer in zip(answered, expected, strict=True):
        assert_same_choices(found, answer)
    totals = rig.stepper.totals
    assert 20 < totals.accepted_tokens < totals.drafted_tokens
