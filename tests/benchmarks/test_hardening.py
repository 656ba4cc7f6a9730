"""The soak and the scaling table, at a small size."""

from benchmarks import scaling
from benchmarks.loopback import LoopbackQueue
from benchmarks.soak import _Soak
from prong import LLM
from prong.handler import make_handler
from tests.support.models import write_tiny_model


def test_the_soak_counts_what_is_lost_doubled_or_changed():
    def end(job, text):
        job.chunks = [[{"index": 0, "text": text, "token_ids": [], "finish_reason": "stop"}]]
        job.results = [{"output": job.chunks}]

    with LoopbackQueue() as queue:
        run = _Soak(queue, 60)
        run.advance(60)
        jobs = list(queue.jobs.values())
        for job in jobs:
            end(job, "a")
        jobs[0].results, jobs[0].worker = [], "gone"
        assert queue.requeue("gone") == [jobs[0]]
        end(jobs[0], "b")
        jobs[1].results.append({"error": "too"})
        jobs[2].results = []
        jobs[3].chunks = []
        jobs[4].chunks = jobs[4].chunks * 2
        assert run.tally() == {
            "answered": 56,
            "holed_or_repeated": 2,
            "requeued": 1,
            "wrong": 1,
            "ended_twice": 1,
            "lost": 1,
        }


def test_every_scaling_case_is_a_sound_job(tmp_path, monkeypatch):
    with LLM(write_tiny_model(tmp_path), device="cpu", kv_cache_tokens=4096) as llm:
        for name, (field, _, others) in list(scaling.CASES.items()):
            monkeypatch.setitem(scaling.CASES, name, (field, 1, others | {"max_tokens": 2}))
            figures = scaling.measure_case(make_handler(llm.engine), name)
            assert figures.keys() == {"forward_s", "other_s", "megabytes"}
