"""JSON of any size, against json itself."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prong import RequestError
from prong.jobs import json_outline, json_reading, limits
from prong.jobs.job import parse_job
from prong.jobs.json_reading import read_json
from prong.worker.taken_jobs import read_jobs

TEXTS = st.text('a,:[]{}"\\é🙂', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
)


def containers(value):
    if not isinstance(value, dict | list):
        return 0
    inner = value.values() if isinstance(value, dict) else value
    return 1 + isinstance(value, dict) * len(value) + sum(map(containers, inner))


def emptied(value, depth):
    if isinstance(value, dict):
        return {key: emptied(each, depth - 1) for key, each in value.items() if depth}
    return [emptied(each, depth - 1) for each in value if depth] if type(value) is list else value


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(VALUES, max_size=4), st.integers(2, 9), st.booleans())
def test_the_outline_is_right_wherever_the_slices_fall(value, slice_chars, is_ascii):
    text = json.dumps(value, ensure_ascii=is_ascii)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_outline, "_SLICE_CHARS", slice_chars)
        patch.setattr(json_reading, "QUICK_TEXT_BYTES", 0)
        patch.setattr(json_reading, "_QUICK_VALUES", 0)
        assert [*json_outline.running_counts(text)][-1][1] == containers(value)
        found = [
            json.loads(text[start:end]) for start, end in json_outline.container_spans(text, 1)
        ]
        assert found == [each for each in value if containers(each)]
        assert json.loads(json_outline.pruned(text.encode(), 2)) == emptied(value, 2)
        assert read_json(text.encode("utf-16"), "body") == value


@pytest.mark.parametrize(("item", "limit"), [("1", "VALUES"), ("[]", "CONTAINERS")])
def test_too_many_values_are_refused_unread_and_fail_only_their_job(item, limit):
    most = getattr(limits, f"MAX_BODY_{limit}")
    many = f'{{"id": "b", "input": {{"metadata": [{",".join([item] * most)}]}}}}'
    good, bad = asyncio.run(read_jobs(f'[{{"id": "a", "input": 1}}, {many}]'.encode()))
    assert (good.envelope["input"], good.refusal, bad.id) == (1, None, "b")
    assert bad.refusal.field == "input" and f"{most:,}" in bad.refusal.problem
    assert read_json(json.dumps({"prompt": many}).encode(), "body") == {"prompt": many}


def test_a_chat_too_large_for_any_context_is_not_rendered():
    with pytest.raises(RequestError, match="messages: should take at most 16 MB"):
        parse_job({"messages": [{"role": "user", "content": "a" * limits.MAX_JSON_BYTES}]})


def test_json_inside_a_string_is_bounded_too():
    many = "[" + "[]," * 10**6 + "1]"
    calls = [{"function": {"name": "f", "arguments": many}}]
    for job in [
        {"prompt": "a", "guided_json": many},
        {"messages": [{"role": "assistant", "tool_calls": calls}]},
    ]:
        with pytest.raises(RequestError, match="at most 500,000"):
            parse_job(job)
