"""Counted in steps, never in seconds."""

import random

import pytest

from tests.support.rig import Rig, choices

SMALL = {"max_tokens": 4, "ignore_eos": True}
LONG = {"max_tokens": 60, "ignore_eos": True, "seed": 0}
LARGE_JOBS = {
    "many choices": [([7] * 20, {"n": 300, **LONG})] * 2,
    "wide beams": [([7] * 20, {"n": 50, "use_beam_search": True, **LONG})] * 2,
    "long prompts": [([token] * 2000, SMALL) for token in (7, 8)],
}


def finish_step(rig, group):
    start = rig.stepper.totals.steps
    while not group.done:
        rig.step()
    return rig.stepper.totals.steps - start


def submit(rig, prompt, params):
    rig.submit(prompt, **params)
    return list(rig.scheduler.groups)[-1]


@pytest.mark.parametrize("pages", [200, 2000])
@pytest.mark.parametrize("large", LARGE_JOBS)
def test_large_jobs_do_not_hold_up_small_ones(tiny, large, pages):
    rig = Rig(
        tiny, pages=pages + 50 * (large == "wide beams") + 20, context=2048, prefill_tokens=64
    )
    first, _ = (submit(rig, *job) for job in LARGE_JOBS[large])
    served = 0
    while not first.done and served < 12:
        rig.step()
        assert finish_step(rig, submit(rig, [9 + served] * 10, SMALL)) <= 10
        served += 1
    assert served >= 5


@pytest.mark.parametrize("large", LARGE_JOBS)
def test_a_flood_of_small_jobs_does_not_starve_a_large_one(tiny, large):
    def steps_taken(flooded):
        rig, rng = Rig(tiny, pages=400, context=2048, prefill_tokens=64), random.Random(0)
        group = None
        for step in range(3000):
            while flooded and len(rig.scheduler.groups) < 100:
                rig.submit(rng.choices(range(512), k=3), max_tokens=rng.randint(5, 30))
            if step == 10:
                prompt, params = LARGE_JOBS[large][0]
                group = submit(rig, prompt, params | {"max_tokens": 8})
            rig.step()
            if group and group.done:
                return step - 10
        pytest.fail("starved")

    assert steps_taken(flooded=True) <= 4 * steps_taken(flooded=False) + 100


def test_preemption_does_not_thrash(tiny, monkeypatch):
    rig, computed = Rig(tiny, pages=60, prefix_caching=False), []
    forward = rig.runner.forward
    monkeypatch.setattr(rig.runner, "forward", lambda p: (computed.extend(p.token_ids), forward(p)))
    replies = [rig.submit([job] * 30, max_tokens=200, ignore_eos=True) for job in range(20)]
    order = list(rig.scheduler.groups)
    while rig.stepper.busy:
        oldest = next((group for group in order if not group.done), None)
        rig.step()
        assert oldest is None or oldest.done or oldest.running
    assert all(choices(reply)[0].output_tokens == 200 for reply in replies)
    assert rig.scheduler.preemptions > 0 and len(computed) < 1.7 * 20 * 230
