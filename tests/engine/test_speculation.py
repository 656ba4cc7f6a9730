"""Drafts change no answer, and the host plans each step before it has read the one before."""

import itertools
import random

import pytest
import torch

from prong.engine import stepper
from prong.engine.sampling.sampler import PendingDraws
from prong.engine.search import suffix_guesser
from prong.engine.search.suffix_guesser import SuffixGuesser
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.rig import Rig, assert_same_choices

JOB = {"max_tokens": 70, "ignore_eos": True, "logprobs": 1}


def know_the_answers(monkeypatch, answers, wrong):
    """Drafts from `answers`, which are by prompt, with that share of wrong tokens."""
    rng = random.Random(0)

    class Seer:
        def __init__(self, prompt):
            self.answer = answers[tuple(prompt)]

        def propose(self, output_ids, assumed, unseen, most, to_beat):
            coming = self.answer[len(output_ids) + len(assumed) + unseen :]
            count = rng.randint(0, most) if wrong else most
            return [token ^ (rng.random() < wrong) for token in coming[:count]]

        def learn(self, proposed, accepted):
            assert 0 <= accepted <= proposed

    monkeypatch.setattr(stepper, "SuffixGuesser", Seer)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["llama", "gemma4_unified", "qwen3_5"])
def test_any_drafts_in_a_small_cache_change_no_answer(tmp_path, monkeypatch, family, seed):
    rng, model = random.Random(seed), write_tiny_model(tmp_path, **FAMILIES[family])
    options = [{"frequency_penalty": 0.5}, {"no_repeat_ngram_size": 2}, {"stop": ("e",)}, {}]
    prompts = [rng.choices(range(3, 512), k=rng.randint(1, 40)) for _ in options]
    jobs = [
        (prompt, JOB | {"seed": seed} | more) for prompt, more in zip(prompts, options, strict=True)
    ]
    plain = Rig(model, dtype=torch.float64, prefix_caching=False)
    expected = plain.run_together(jobs)
    answers = {tuple(p): choice.token_ids for p, [choice] in zip(prompts, expected, strict=True)}
    know_the_answers(monkeypatch, answers, wrong=0.1)
    sizes = {"pages": (14, 20, 64)[seed], "prefill_tokens": (256, 12, 256)[seed], "context": 200}
    if plain.capacity.block_pages:
        sizes["blocks"] = (9, 20, 64)[seed]
    rig = Rig(model, dtype=torch.float64, draft_tokens=64, **sizes)
    answered = rig.run_together(jobs) if seed else rig.run_squeezed(jobs, after=4)
    for found, answer in zip(answered, expected, strict=True):
        assert_same_choices(found, answer)
    assert 40 < rig.stepper.totals.accepted_tokens < rig.stepper.totals.drafted_tokens
    # What they left in the prefix cache is sound too.
    turns = [
        ([*prompt, *answer, 5], JOB | {"max_tokens": 1, "seed": 0})
        for prompt, answer in answers.items()
    ]
    answers |= {tuple(prompt): [] for prompt, _ in turns}
    for found, answer in zip(rig.run_together(turns), plain.run_together(turns), strict=True):
        assert_same_choices(found, answer)


@pytest.mark.parametrize(
    ("overlaps", "host_s", "device_s", "is_ahead"),
    [(True, 4, 6, True), (True, 1, 19, False), (False, 4, 6, False)],
)
def test_the_device_waits_for_a_drafts_reading_only_where_that_pays(
    tiny, monkeypatch, overlaps, host_s, device_s, is_ahead
):
    [expected] = Rig(tiny).run([5], seed=0, **JOB)
    know_the_answers(monkeypatch, {(5,): expected.token_ids}, wrong=0)
    rig, events, now = Rig(tiny, draft_tokens=32, overlaps=overlaps), [], [0]

    def timed(name, seconds, work):
        def run(argument):
            events.append(name)
            now[0] += seconds
            return work(argument)

        return run

    monkeypatch.setattr(stepper, "monotonic", lambda: now[0])
    monkeypatch.setattr(rig.runner, "forward", timed("F", host_s, rig.runner.forward))
    monkeypatch.setattr(PendingDraws, "result", timed("r", device_s, PendingDraws.result))
    assert_same_choices(rig.run([5], seed=0, **JOB), [expected])
    order = "".join(events)
    # The last step is read with nothing left to queue.
    queued = [
        order[:at].count("F") - order[:at].count("r") for at, e in enumerate(order) if e == "r"
    ]
    assert (min(queued[:-1]) == 2) == is_ahead
    assert rig.stepper.totals.steps <= 7


@pytest.mark.parametrize("seed", range(10))
def test_a_draft_follows_the_latest_longest_match(seed):
    rng = random.Random(seed)
    text = rng.choices([0, 1, 0xD800, 70_000], [8, 8, 1, 1], k=120)
    drafter = SuffixGuesser(text[:20])
    for known, assumed, unseen in itertools.product(range(20, 110, 7), (3, 0), (0, 1)):
        seen, expected = text[: known + assumed], []
        for length, end in itertools.product((1, 2, 4, 8, 16), range(len(seen))):
            if length <= end and seen[end - length : end] == seen[-length:]:
                expected = (seen[end:] * 20)[unseen : unseen + min(length, 9)]
        assert drafter.propose(text[20:known], seen[known:], unseen, 9, 1) == expected


def test_a_long_history_with_no_match_is_seldom_searched(monkeypatch):
    drafter, searches = SuffixGuesser(list(range(100_000))), []
    as_text = suffix_guesser._as_text
    monkeypatch.setattr(suffix_guesser, "_as_text", lambda ids: searches.append(1) or as_text(ids))
    output = list(range(100_000, 100_070))
    assert not any(drafter.propose(output[:count], [], 1, 15, 1) for count in range(70))
    assert len(searches) <= 12
