import math
from types import SimpleNamespace

import orjson
from hypothesis import given, settings
from hypothesis import strategies as st

from prong import payload
from prong.choices import ChoiceWriter
from prong.engine.request import ChoiceDelta, TokenLogprob
from prong.job import parse_job
from tests.front.scripted import ScriptedEngine
from tests.support.worker import join_stream

seeded = settings(max_examples=150, derandomize=True, deadline=None)


def json_bytes(value):
    return len(orjson.dumps(value))


def write(job, deltas):
    request = SimpleNamespace(prompt=job.prompt, seed=7)
    return ChoiceWriter(ScriptedEngine(), job, request).write(deltas)


@st.composite
def answers(draw):
    """A job, and its whole answer."""
    top, prompt_top = draw(st.tuples(*[st.none() | st.integers(0, 2)] * 2))
    prompt_tokens, tokens = draw(st.integers(1, 12)), draw(st.integers(0, 30))
    fields = {"logprobs": top, "prompt_logprobs": prompt_top, "n": draw(st.integers(1, 3))}
    fields |= {"prompt": [0] * prompt_tokens, "max_tokens": tokens, "ignore_eos": True}
    job = parse_job(fields | {"return_token_ids": draw(st.booleans())})

    def rows(count, top):
        value = draw(st.floats(max_value=0))
        return [TokenLogprob(at, value, ((at, value),) * top) for at in range(count)]

    return job, [
        ChoiceDelta(
            index,
            draw(st.text(max_size=5)) * draw(st.integers(0, 200)),
            list(range(tokens)),
            tokens,
            logprobs=None if top is None else rows(tokens, top),
            prompt_logprobs=(
                None if prompt_top is None else [None, *rows(prompt_tokens - 1, prompt_top)]
            ),
            finish_reason="length",
        )
        for index in range(job.params.n)
    ]


@seeded
@given(answers())
def test_the_bounds_enclose_what_is_posted(answer):
    job, deltas = answer
    choices = write(job, deltas)
    certain = payload.certain_bytes(job, len(job.prompt), job.params.max_tokens)
    least = payload.least_bytes(job, deltas)
    assert least == certain + sum(len(delta.text) for delta in deltas)
    assert least <= json_bytes(choices) <= payload.posted_bytes(choices)


@seeded
@given(answers())
def test_split_chunks_fit_and_join_to_the_whole(answer):
    choices = write(*answer)
    chunks = list(payload.chunks(choices, 600))
    assert all(json_bytes(chunk) <= size <= 600 for chunk, size in chunks)
    assert join_stream([chunk for chunk, _ in chunks]) == choices


def test_nothing_is_certain_of_a_job_that_may_stop():
    fields = {"prompt": [0], "n": 4, "logprobs": 20}
    for may_stop in [{}, {"stop": "a"}, {"stop_token_ids": [1]}, {"guided_regex": "a"}]:
        job = parse_job(fields | may_stop | {"ignore_eos": bool(may_stop)})
        assert payload.certain_bytes(job, 1, 256) == 0
    assert payload.certain_bytes(parse_job(fields | {"min_tokens": 1}), 1, 256) > 0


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
