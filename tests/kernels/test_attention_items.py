"""Items that are used again are those that would be planned afresh."""

import random

import numpy as np
import pytest

from prong.kernels import attention_items
from prong.kernels.attention_items import ItemPlanner, plan_items
from prong.kernels.tables import TOKEN


@pytest.mark.parametrize("seed", range(12))
def test_a_planner_gives_each_step_its_own_items(monkeypatch, seed):
    rng, planned = random.Random(seed), []
    settings = (rng.choice([4, 16]), rng.choice([128, 512]), rng.choice([6, 999]), seed % 3 * 200)
    planner, prefix = ItemPlanner(*settings), rng.choice([0, 300, 700])
    monkeypatch.setattr(
        attention_items, "plan_items", lambda *given: planned.append(1) or plan_items(*given)
    )
    positions = [prefix + rng.randrange(900) for _ in range(4)]
    for _ in range(300):
        positions = [position + 1 for position in positions]
        if rng.random() < 0.02:
            positions[rng.randrange(4)] = prefix + rng.randrange(900)
        found, fresh = np.zeros((2, 4), TOKEN)
        found["position"] = fresh["position"] = positions
        spans = np.ones(4, int), np.array([0, prefix, prefix, 0])
        items = planner.plan(found, *spans)
        assert sorted(items.tolist()) == sorted(plan_items(fresh, *spans, *settings).tolist())
        assert found.tolist() == fresh.tolist()
    assert len(planned) < 75
