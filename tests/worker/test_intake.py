"""What a queue worker asks for, and what it makes of the reply."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prong.engine.engine import EngineStats
from prong.worker.intake import Intake
from prong.worker.taken_jobs import read_jobs


def intake(max_jobs=300, **stats):
    engine = SimpleNamespace(stats=lambda: EngineStats(**({"free_rows": 1000} | stats)))
    return Intake(engine, max_jobs)


@pytest.mark.parametrize(
    ("stats", "held", "wanted"),
    [
        ({}, 0, 16),
        ({"max_jobs": 3}, 1, 2),
        ({"free_rows": 2}, 0, 2),
        ({"arriving_jobs": 10}, 10, 6),
        ({"running_jobs": 64, "free_share": 0.9}, 64, 64),
        ({"running_jobs": 60, "free_share": 0.25}, 60, 20),
        ({"running_jobs": 1, "free_share": 0.2}, 1, 1),
        ({"running_jobs": 1, "free_share": 0.2, "arriving_jobs": 1}, 2, 0),
        ({"running_jobs": 200, "free_share": 0.9}, 290, 10),
        ({"running_jobs": 1, "waiting_jobs": 1, "free_share": 0.9}, 2, 0),
    ],
)
def test_a_poll_asks_for_what_could_start(stats, held, wanted):
    assert intake(**stats).jobs_wanted(held) == wanted


def test_a_job_that_is_slow_to_prepare_takes_one_place_and_blocks_no_other():
    idle = intake()
    with idle.preparing:
        assert idle.jobs_wanted(1) == 15
    assert idle.jobs_wanted(0) == 16


TEXTS = st.text('[]{}"\\,:aé', max_size=8)
VALUES = st.recursive(
    TEXTS | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(VALUES, max_size=3), st.integers(0, 3), st.sampled_from([None, 1]))
def test_the_jobs_beside_an_unreadable_one_are_read_as_json_reads_them(inputs, place, indent):
    sound = [{"input": each, "id": str(at)} for at, each in enumerate(inputs)]
    mixed = [*sound[:place], {"input": [inputs, "HUGE"], "id": "bad"}, *sound[place:]]
    reply = json.dumps(mixed, indent=indent, ensure_ascii=False).replace('"HUGE"', "9" * 5000)
    jobs = asyncio.run(read_jobs(reply.encode()))
    assert [job.envelope for job in jobs if not job.refusal] == sound
    assert [job.id for job in jobs if job.refusal] == ["bad"]
