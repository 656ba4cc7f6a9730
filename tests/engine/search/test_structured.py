"""Structured outputs through the whole engine."""

import json
import random
import re

import jsonschema
import pytest
import torch

from prong.engine.constraints import compiler
from prong.engine.errors import RequestError
from prong.engine.request import Structure
from tests.engine.constraints.test_grammar import DEFS, random_schema
from tests.engine.search.oracles import beams
from tests.support.models import reference_model, write_tiny_model
from tests.support.rig import Rig

PROMPT = [300, 301, 302]
EOS = 2
both_modes = pytest.mark.parametrize("mode", [{"n": 3, "seed": 0}, beams(3)], ids=["n", "beams"])


@pytest.fixture(scope="module")
def rig(tiny):
    return Rig(tiny, rows=128)


def token(rig, text):
    [token_id] = rig.tokenizer.encode_verbatim([text], "test")[0]
    return token_id


@pytest.mark.parametrize("tokenizer", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("eos_ids", [[], [EOS]], ids=len)
def test_every_finished_json_answer_validates(tmp_path, tokenizer, eos_ids):
    rig = Rig(write_tiny_model(tmp_path, tokenizer=tokenizer, eos_ids=eos_ids))
    rng, jobs = random.Random(len(eos_ids)), []
    # A random model closes nothing unless it is urged to.
    closing = {token(rig, mark): 5.0 for mark in '"]}'} | dict.fromkeys(eos_ids, 5.0)
    for seed in range(16):
        schema = json.dumps(random_schema(rng, 2) | {"$defs": DEFS})
        job = rng.choice([{"n": 3, "seed": seed}, beams(3, length_penalty=0.0)])
        job |= rng.choice([{}, {"ignore_eos": True}, {"min_tokens": 6}, {"stop_token_ids": (1,)}])
        job |= {"structure": Structure("json", schema), "logit_bias": closing, "max_tokens": 40}
        jobs.append((PROMPT, job))
    finished = 0
    for (_, job), answer in zip(jobs, rig.run_together(jobs), strict=True):
        validator = jsonschema.Draft202012Validator(json.loads(job["structure"].spec))
        for choice in answer:
            if choice.finish_reason == "stop":
                validator.validate(json.loads(choice.text))
                finished += 1
    assert finished > 30


@both_modes
@pytest.mark.parametrize(
    "rule",
    [{"ignore_eos": True}, {"min_tokens": 20}, {"allowed_token_ids": tuple(range(3, 512))}],
    ids=lambda rule: next(iter(rule)),
)
def test_a_spent_grammar_ends_in_eos_whatever_else_is_asked(rig, mode, rule):
    job = mode | rule | {"structure": Structure("regex", "[xyz]{1,3}"), "logit_bias": {EOS: -50}}
    for choice in rig.run(PROMPT, **job):
        assert re.fullmatch("[xyz]{3}", choice.text)
        assert (choice.token_ids[3:], choice.finish_reason) == ([EOS], "stop")


@both_modes
def test_a_stop_id_may_end_a_whole_answer_as_eos_may(rig, mode):
    job = {"structure": Structure("regex", "[xyz]{2,}"), "logit_bias": {1: 50}, "max_tokens": 3}
    for choice in rig.run(PROMPT, stop_token_ids=(1,), **job, **mode):
        assert (len(choice.text), choice.stop_reason) == (2, 1)


@both_modes
def test_a_stop_id_that_the_grammar_allows_as_text_still_stops(rig, mode):
    dash = token(rig, "-")
    job = mode | {"structure": Structure("regex", "[xyz]-z"), "stop_token_ids": (dash,)}
    for choice in rig.run(PROMPT, **job):
        assert (len(choice.text), choice.stop_reason) == (1, dash)
    with pytest.raises(RequestError, match="no token is left"):
        rig.run(PROMPT, min_tokens=2, **job)


@pytest.mark.parametrize(
    "structure",
    [
        Structure("json", '{"type": "objekt"}'),
        Structure("regex", "(a"),
        Structure("grammar", "start: missing"),
        Structure("choice", ()),
    ],
    ids=lambda structure: structure.kind,
)
def test_a_bad_structure_is_refused_before_it_is_queued(rig, structure):
    with pytest.raises(RequestError, match=r"^structured_outputs: "):
        rig.submit(PROMPT, structure=structure)
    assert not rig.stepper.busy


def test_retrieval_from_a_catalogue_of_100_000(rig, tiny, monkeypatch):
    compiled, build = [], compiler.Catalogue
    monkeypatch.setattr(compiler, "Catalogue", lambda *args: compiled.append(1) or build(*args))
    numbers = random.Random(0).sample(range(10**6), 100_000)
    for prompt in (PROMPT, PROMPT[::-1]):
        ids = tuple(f"{number:06}" for number in numbers)
        job = beams(128, max_tokens=7, length_penalty=0.0, structure=Structure("choice", ids))
        found = rig.run(prompt, **job)
        assert len({each.text for each in found} & set(ids)) == 128
        rows = [prompt + each.token_ids for each in found]
        padded = torch.tensor([row + [0] * (10 - len(row)) for row in rows])
        logprobs = reference_model(tiny)(padded).logits.log_softmax(2)
        odds = [
            sum(logprobs[index, at - 1, row[at]].item() for at in range(len(prompt), len(row)))
            for index, row in enumerate(rows)
        ]
        assert [each.score for each in found] == pytest.approx(odds, abs=1e-3)
        assert odds == pytest.approx(sorted(odds, reverse=True), abs=1e-3)
    assert len(compiled) == 1
