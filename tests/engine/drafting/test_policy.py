"""The draft's length, on a simulated device whose true costs the policy is not told."""

import random

import pytest

from prong.engine.scheduling.draft_policy import DraftPolicy


def speedup(policy, rate, seconds, steps=4000, running=1):
    """Tokens a second, as a share of what no drafter would give. Steps slow down as they go.

    As in the engine, a step's time is known only after the next is planned, and some have none.
    """
    rng, tokens, spent, timed = random.Random(0), 0, 0.0, None
    for step in range(steps):
        length, accepted = policy.choose(running), 0
        while accepted < length and rng.random() < rate:
            accepted += 1
        if length:
            policy.acceptance.learn(length, accepted)
        hiccup = 5 if rng.random() < 0.02 else 1
        if timed and rng.random() < 0.8:
            policy.observe(*timed)
        timed = length, seconds(length) * (1 + step / 2000) * rng.uniform(1, 1.04) * hiccup
        tokens, spent = tokens + 1 + accepted, spent + seconds(length)
    return tokens / spent


def best(rate, seconds):
    return max(sum(rate**count for count in range(k + 1)) / seconds(k) for k in range(8))


@pytest.mark.parametrize("estimate", [0.05, 0.4])
@pytest.mark.parametrize(("first", "each"), [(0.05, 0.05), (0.4, 0.4), (0.6, 0.1), (1.0, 0.9)])
@pytest.mark.parametrize("rate", [0.0, 0.3, 0.65, 0.9])
def test_it_finds_a_good_length_and_never_loses_much(rate, first, each, estimate):
    def seconds(length):
        return 1 + first + each * (length - 1) if length else 1

    found = speedup(DraftPolicy(estimate, 7), rate, seconds)
    assert found > 0.98 and found > 0.9 * best(rate, seconds)


def test_it_stops_under_load_and_starts_again_when_guesses_improve():
    policy = DraftPolicy(0.1, 7)
    assert speedup(policy, 0.8, lambda length: 1 + length, running=60) > 0.98
    assert speedup(policy, 0.0, lambda length: 1 + 0.1 * length) > 0.98
    assert speedup(policy, 0.8, lambda length: 1 + 0.1 * length) > 2
