"""Sequences that leave, wait or start again between one draft and the next."""

import random

import pytest
import torch

from prong.engine import output_stream
from prong.engine.request import Structure
from tests.support.drafters import drafter_settings
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.rig import Rig, assert_same_choices, outcome

JOB = {"max_tokens": 40, "ignore_eos": True, "seed": 3, "temperature": 3.0, "logprobs": 1}
JOB |= {"allowed_token_ids": (7, 8), "frequency_penalty": 0.01}


def check_rows_are_filled_first(rig):
    """A drafter runs before the step's fills, so on a new row it would follow stale slots."""
    plan = rig.scheduler.plan

    def checked():
        stems = {group: group.stem for group in rig.scheduler.groups}
        step = plan()
        assert all(group.stem is stems[group] for group, _ in step.lanes)
        return step

    rig.scheduler.plan = checked


@pytest.mark.parametrize("kind", ["model", "eagle3"])
def test_a_sequence_that_starts_again_at_once_has_no_lane_in_that_step(tiny, tmp_path, kind):
    jobs = [(random.Random(size).choices(range(3, 512), k=size), JOB) for size in (14, 30)]
    settings = drafter_settings(kind, tiny, tmp_path / "drafter")
    rig = Rig(tiny, dtype=torch.float64, settings=settings, draft_length=lambda: 3)
    check_rows_are_filled_first(rig)
    replies = [rig.submit(prompt, **params) for prompt, params in jobs]
    while rig.stepper.calls:
        rig.step()
        rig.step()
        # As after late masks, or on outgrowing LongRoPE's short factors.
        rig.stepper._record()
        for group in list(rig.scheduler.groups)[:1]:
            rig.scheduler.evict(group)
    expected = Rig(tiny, dtype=torch.float64).run_together(jobs)
    for reply, answer in zip(replies, expected, strict=True):
        assert_same_choices(outcome(reply), answer)


@pytest.mark.parametrize(("family", "overlaps"), [("llama", True), ("qwen3_5", False)])
def test_a_guess_that_overflows_fails_only_a_job_that_draws_it(tmp_path, family, overlaps):
    model = write_tiny_model(tmp_path / "model", **FAMILIES[family])
    settings = drafter_settings("eagle3", model, tmp_path / "drafter")
    plain, rig = (
        Rig(model, dtype=torch.float64, overlaps=overlaps, **options)
        for options in ({}, {"settings": settings, "draft_length": lambda: 3})
    )
    for each in (plain, rig):
        each.runner.decoder.network.embedding[9] = torch.inf
    rig.may_spoil = True
    job = JOB | {"allowed_token_ids": (7, 8, 9, 10, 11, 12), "max_tokens": 3}
    jobs = [([5] * 13, job | {"seed": seed, "n": 1 + seed % 3}) for seed in range(24)]
    expected = plain.run_together(jobs)
    assert 2 < sum(isinstance(each, str) for each in expected) < 20
    for found, answer in zip(rig.run_together(jobs), expected, strict=True):
        assert_same_choices(found, answer)


def test_steps_too_wide_to_draft_in_are_not_timed(tiny, tmp_path):
    rig = Rig(tiny, settings=drafter_settings("eagle3", tiny, tmp_path), draws=2)
    timed = []
    rig.scheduler.draft_planner.policy.observe = lambda length, seconds: timed.append(length)
    rig.run([5], **JOB | {"n": 3, "max_tokens": 8})
    assert not timed
    rig.run([5], **JOB | {"max_tokens": 8})
    assert timed


class Sevens:
    """Always guesses the token 7, and notes how that fared."""

    def __init__(self):
        self.learnt = []

    def propose(self, output_ids, assumed, unseen, most, to_beat):
        return [7] * most

    def learn(self, proposed, accepted):
        self.learnt.append((proposed, accepted))


@pytest.fixture
def sevens(monkeypatch):
    guesser = Sevens()
    monkeypatch.setattr("prong.engine.stepper.SuffixGuesser", lambda prompt: guesser)
    return guesser


def test_a_guess_that_the_grammar_rules_out_counts_as_a_miss(tiny, sevens):
    rig = Rig(tiny, draft_tokens=4, overlaps=False)
    rig.run([5], structure=Structure("regex", "[ab]{12}"), max_tokens=20, seed=0)
    assert len(sevens.learnt) > 3 and {*sevens.learnt} == {(3, 0)}
    assert rig.stepper.totals.drafted_tokens == 3 * len(sevens.learnt)


def test_a_paused_calls_lag_holds_no_prompt_back(tmp_path, monkeypatch, sevens):
    model = write_tiny_model(tmp_path, **FAMILIES["qwen3_5"])
    rig = Rig(model, draft_tokens=32, prefill_tokens=4, overlaps=False)
    rig.submit([5], stream=True, max_tokens=99, allowed_token_ids=(7,))
    [group] = rig.scheduler.groups
    while rig.stepper.totals.steps < 1 or group.running[0].lag < 4:
        rig.step()
        if rig.stepper.totals.drafted_tokens or group.running[0].draft:
            monkeypatch.setattr(output_stream, "MAX_UNREAD_BYTES", 0)
            group.call.update_pause()
    assert group.call.is_paused
    rig.submit([5, 6, 7], max_tokens=2)
    for _ in range(8):
        rig.step()
    assert len(rig.stepper.calls) == 1


def test_drafts_cross_pages_when_every_row_is_taken(tiny, sevens):
    rigs = [Rig(tiny, draft_tokens=12, rows=rows, overlaps=False) for rows in (1, 8)]
    for rig in rigs:
        rig.run([5] * 3, max_tokens=90, allowed_token_ids=(7,))
    assert len({(rig.stepper.totals.steps, rig.stepper.totals.drafted_tokens) for rig in rigs}) == 1
