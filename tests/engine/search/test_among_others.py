"""A beam search gives its solo answer however it is batched, streamed, preempted or run."""

import copy
import random

import pytest
import torch

from prong.engine.errors import RequestError
from prong.engine.request import Structure
from tests.engine.search.oracles import beams
from tests.support.models import reference_model
from tests.support.rig import Rig, assert_same_choices, outcome

FORCED = {"force_words": (("lazy dog",), ("river", "boat"))}
KINDS = [
    {},
    {"stop": ("e t", "ing", "o"), "min_tokens": 3},
    {"logit_bias": {2: 5.0, 300: 4.0}, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"top_k": 2, "no_repeat_ngram_size": 2, "prompt_logprobs": 1},
    {"structure": Structure("regex", "([a-z]{2,5} ){12,14}")},
    {"structure": Structure("choice", ("the lazy dog", "the lazy fox sleeps", "the", "a river"))},
    FORCED,
    FORCED | {"structure": Structure("regex", "[a-z ]+"), "logit_bias": {2: 4.0}},
]


@pytest.fixture(scope="module")
def solo(tiny):
    """Jobs, each with its answer when run alone."""
    rng, rig, jobs = random.Random(0), Rig(tiny, prefix_caching=False), []
    stem = [rng.randrange(3, 512) for _ in range(34)]
    for kind in KINDS:
        width = rng.randint(2, 5)
        job = beams(width, rng.randint(1, width), max_tokens=rng.randint(38, 44), logprobs=2)
        jobs.append((stem[: rng.choice([1, 16, 17, 30, 34])], job | kind))
    jobs += [(stem, {"n": 2, "seed": seed, "max_tokens": 60}) for seed in range(2)]
    return [(prompt, params, rig.run(prompt, **params)) for prompt, params in jobs]


def test_logprobs_and_usage_are_the_models_own(tiny, solo):
    for prompt, params, answer in solo[: len(KINDS)]:
        for choice in answer:
            logits = reference_model(tiny)(torch.tensor([prompt + choice.token_ids])).logits
            rows = logits[0, len(prompt) - 1 : -1].log_softmax(1)
            own = rows[range(len(rows)), choice.token_ids].tolist()
            assert choice.output_tokens == len(choice.token_ids) <= params["max_tokens"]
            assert [each.token_id for each in choice.logprobs] == choice.token_ids
            assert [each.logprob for each in choice.logprobs] == pytest.approx(own, abs=1e-4)
            assert choice.cumulative_logprob == pytest.approx(sum(own), abs=1e-3)
            top = [[token for token, _ in each.top] for each in choice.logprobs]
            assert top == rows.topk(2).indices.tolist()
            if "force_words" in params:
                assert "lazy dog" in choice.text
                assert "river" in choice.text or "boat" in choice.text


def test_a_stream_joins_to_the_unstreamed_answer(tiny, solo):
    rig, early_chunks = Rig(tiny), 0
    for prompt, params, answer in solo[: len(KINDS)]:
        reply, chunks, joined = rig.submit(prompt, stream=True, **params), [], {}
        while rig.stepper.busy:
            rig.step()
            chunks += filter(None, [reply._take()])
        for chunk in chunks[:-1]:
            assert [(delta.index, delta.finish_reason) for delta in chunk] == [(0, None)]
            early_chunks += 1
        for delta in (delta for chunk in chunks for delta in chunk):
            if delta.index in joined:
                assert delta.prompt_logprobs is None
                joined[delta.index].absorb(delta)
            else:
                joined[delta.index] = copy.deepcopy(delta)
            assert delta.output_tokens == len(joined[delta.index].token_ids)
        assert_same_choices(list(joined.values()), answer)
    assert early_chunks > 10


@pytest.mark.parametrize("kind", [0, 3, 6])
def test_preempted_by_an_older_job(tiny, solo, kind):
    prompt, params, answer = solo[kind]
    pages = len(prompt) // 16 + 4 * params["best_of"]
    rig = Rig(tiny, pages=pages, rows=8, prefill_tokens=16, context=128)
    older = {"n": 3, "seed": 0, "max_tokens": 40, "ignore_eos": True}
    rig.submit([300], **older)
    reply, preempted = rig.submit(prompt, **params), False
    _, search = rig.scheduler.groups
    while rig.stepper.busy:
        rig.step()
        preempted |= bool(search.waiting and search.waiting[0].drawn)
    rig.drain()
    assert preempted
    assert_same_choices(outcome(reply), answer)


def test_batched_preempted_and_cancelled(tiny, solo):
    rng = random.Random(0)
    for prefill_tokens in (9, 64):
        rig = Rig(tiny, pages=20, rows=16, draws=4, prefill_tokens=prefill_tokens, context=128)
        started, cancelled = [], set()
        for prompt, params, answer in rng.sample(solo, len(solo)):
            started.append((rig.submit(prompt, stream=rng.random() < 0.5, **params), answer))
            for _ in range(rng.randint(0, 20)):
                rig.step()
            if rng.random() < 0.2 and not (victim := rng.choice(started)[0])._ended:
                victim.abort()
                cancelled.add(victim)
        rig.drain()
        for reply, answer in started:
            expected = "job: it was cancelled" if reply in cancelled else answer
            assert_same_choices(outcome(reply), expected)


@pytest.mark.parametrize("kind", [{}, FORCED], ids=["plain", "force_words"])
def test_cancelled_at_any_step(tiny, kind):
    rig, job = Rig(tiny, prefill_tokens=8, prefix_caching=False), beams(3, max_tokens=8, **kind)
    prompt = list(range(300, 320))
    answer = rig.run(prompt, **job)
    for steps in range(10):
        reply = rig.submit(prompt, **job)
        for _ in range(steps):
            rig.step()
        reply.abort()
        # It takes the rows and pages on which the cancelled step is still running.
        assert_same_choices(rig.run(prompt, **job), answer)
        assert outcome(reply) == "job: it was cancelled"


def test_a_group_that_can_never_fit_is_refused_at_once(tiny):
    rig, prompt = Rig(tiny, pages=9, rows=4, context=64), list(range(300, 321))
    with pytest.raises(RequestError, match="beam_width: 5 is more than"):
        rig.submit(prompt, **beams(5, max_tokens=1))
    with pytest.raises(RequestError, match=r"beam_width: .* never fit .* holds 28 for each"):
        rig.submit(prompt, **beams(4, max_tokens=29))
    found = rig.run(prompt, **beams(4, max_tokens=28, ignore_eos=True))
    assert [each.output_tokens for each in found] == [28] * 4


def test_many_phrases_at_the_full_width_of_the_worker(tiny):
    rig = Rig(tiny, rows=4, prefill_tokens=1, draws=4)
    letters = tuple("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789")
    force_words = (letters, tuple("!#$%&()*+,-./:;<=>?@"), ("dog",))
    found = rig.run([300], **beams(4, max_tokens=6, force_words=force_words, logprobs=20))
    assert len(found) == 4
    assert all(any(p in each.text for p in group) for group in force_words for each in found)


def test_phrases_that_cannot_fit_fail_the_job(tiny):
    with pytest.raises(RequestError, match="force_words: the search found no text"):
        Rig(tiny).run([300], **beams(4, max_tokens=2, **FORCED))
