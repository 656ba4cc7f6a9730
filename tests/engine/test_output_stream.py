import asyncio
import gc
import weakref

import pytest

from prong.engine import stepper
from prong.engine.errors import RequestError
from prong.engine.output_stream import OutputStream, wake
from prong.engine.request import ChoiceDelta
from tests.support.rig import Rig, assert_same_choices, outcome


def test_news_wakes_a_reader_and_is_merged_until_it_reads():
    async def scenario():
        reply = OutputStream(lambda _: None)
        reading = asyncio.ensure_future(anext(aiter(reply)))
        await asyncio.sleep(0)
        wake([reply.post([ChoiceDelta(0, text, [1], 1)], ended=False) for text in "ab"])
        return await reading

    assert asyncio.run(scenario()) == [ChoiceDelta(0, "ab", [1, 1], 1)]


def test_an_error_between_two_reads_is_raised():
    reply = OutputStream(lambda _: None)
    reply.post([ChoiceDelta(0, "a", [1], 1)], ended=False)
    reading = iter(reply)
    next(reading)
    reply.post([], True, RequestError("job", "it broke"))
    with pytest.raises(RequestError, match="it broke"):
        next(reading)


@pytest.mark.parametrize("n", [1, 2])
def test_a_failed_job_is_freed_without_the_collector(tiny, n):
    """A worker seldom collects, and a job's prompts and answers can take many megabytes."""
    rig = Rig(tiny)
    gc.disable()
    try:
        reply = rig.submit([5], n=n, max_tokens=4, allowed_token_ids=(70,), no_repeat_ngram_size=1)
        parts = [weakref.ref(reply), weakref.ref(rig.stepper.calls[reply])]
        rig.drain()
        assert "no token is left" in outcome(reply)
        del reply
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("search", [{"n": 2}, {"n": 2, "stop": ("never",), "logprobs": 2}])
def test_tokens_gather_for_a_streams_interval_but_the_first_and_last(tiny, monkeypatch, search):
    job, rig = {"max_tokens": 25, "ignore_eos": True, "seed": 0} | search, Rig(tiny)
    expected = rig.run([5] * 9, **job)
    monkeypatch.setattr(stepper, "monotonic", lambda: rig.stepper.totals.steps)
    reply, counts, post = rig.submit([5] * 9, stream=True, **job), [], OutputStream.post
    reply.interval_s = 10

    def counted(self, deltas, *rest):
        counts.append([len(delta.token_ids) for delta in deltas])
        return post(self, deltas, *rest)

    monkeypatch.setattr(OutputStream, "post", counted)
    rig.drain()
    assert counts == [[1, 1], [10, 10], [10, 10], [4, 4]]
    assert_same_choices(*reply, expected)
