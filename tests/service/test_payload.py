import math
from types import SimpleNamespace

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prong import RequestError
from prong.engine.logprobs import ENTRY, Logprobs
from prong.engine.request import ChoiceDelta
from prong.handler import _chunks
from prong.jobs import limits
from prong.jobs.job import parse_job
from prong.service.answer_limits import AnswerLimits, Wording
from prong.service.choices import ChoiceWriter
from prong.service.transport import Transport
from tests.support.scripted import ScriptedEngine
from tests.support.worker import join_stream

seeded = settings(max_examples=150, derandomize=True, deadline=None)


def json_bytes(value):
    return len(orjson.dumps(value))


def requests_of(job):
    return [SimpleNamespace(prompt=job.prompts[0], seed=7, max_tokens=job.params.max_tokens)]


def writer(job):
    return ChoiceWriter(ScriptedEngine(), job, requests_of(job))


def write(job, deltas):
    return writer(job).write(deltas)


def queue_limits(job):
    return AnswerLimits(job, requests_of(job), Transport.queue(), Wording())


@st.composite
def answers(draw):
    """A job, and its whole answer."""
    top, prompt_top = draw(st.tuples(*[st.none() | st.integers(0, 2)] * 2))
    prompt_tokens, tokens = draw(st.integers(1, 12)), draw(st.integers(0, 30))
    fields = {"logprobs": top, "prompt_logprobs": prompt_top, "n": draw(st.integers(1, 3))}
    fields |= {"prompt": [0] * prompt_tokens, "max_tokens": tokens, "ignore_eos": True}
    job = parse_job(fields | {"return_token_ids": draw(st.booleans())})

    def rows(logprobs, count):
        value = draw(st.floats(max_value=0, width=32))
        for at in range(count):
            logprobs.append(at, value, ENTRY.pack(at, value) * logprobs.alternatives)
        return logprobs

    return job, [
        ChoiceDelta(
            index,
            draw(st.text(max_size=5)) * draw(st.integers(0, 200)),
            list(range(tokens)),
            tokens,
            logprobs=None if top is None else rows(Logprobs(top), tokens),
            prompt_logprobs=(
                None
                if prompt_top is None
                else rows(Logprobs.of_prompt(prompt_top), prompt_tokens - 1)
            ),
            finish_reason="length",
        )
        for index in range(job.params.n)
    ]


@seeded
@given(answers())
def test_no_answer_that_the_queue_could_carry_is_refused(answer):
    job, deltas = answer
    size = json_bytes({"output": [write(job, deltas)]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_RESULT_BYTES", size)
        sizes = queue_limits(job)
    sizes.check(deltas)
    tokens, chars = sum(d.output_tokens for d in deltas), sum(len(d.text) for d in deltas)
    assert all(tokens * each.token_bytes + chars <= each.most_bytes for each in sizes.while_running)


@seeded
@given(answers())
def test_split_chunks_fit_and_join_to_the_whole(answer):
    job, deltas = answer
    chunks = list(_chunks(writer(job), deltas, 600))
    assert all(json_bytes(chunk) <= 600 for chunk in chunks)
    assert join_stream(chunks) == write(job, deltas)


def test_nothing_is_certain_of_a_job_that_may_stop():
    fields = {"prompt": [0], "n": 1000, "logprobs": 20}
    for may_stop in [{}, {"stop": "a"}, {"stop_token_ids": [1]}, {"guided_regex": "a"}]:
        queue_limits(parse_job(fields | may_stop | {"ignore_eos": bool(may_stop)}))
    with pytest.raises(RequestError, match="10 MB"):
        queue_limits(parse_job(fields | {"min_tokens": 20}))


def test_entries_with_nothing_asked_for_are_dropped():
    held_back = [ChoiceDelta(0, "", [5], 1)]
    assert write(parse_job({"prompt": [0]}), held_back) == []
    [entry] = write(parse_job({"prompt": [0], "return_token_ids": True}), held_back)
    assert (entry["token_ids"], entry["finish_reason"], "seed" in entry) == ([5], None, False)


def test_only_what_json_lacks_is_replaced():
    delta = ChoiceDelta(0, "", [], 0, finish_reason="stop", stop_reason=0)
    delta.cumulative_logprob, delta.score = -20_000.0, -math.inf
    [choice] = write(parse_job({"prompt": [0]}), [delta])
    assert (choice["cumulative_logprob"], choice["score"]) == (-20_000, -9999)
    assert choice["stop_reason"] == 0
