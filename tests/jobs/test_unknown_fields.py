import random
import string
from functools import cache

import pytest

from prong.engine.errors import RequestError
from prong.jobs import limits, unknown_fields
from prong.jobs.job import Chat, parse_job, parse_lenient_job
from prong.jobs.near_names import _is_within, near_names
from prong.jobs.sampling_fields import SamplingFields
from prong.openai.chat_fields import ChatFields
from prong.openai.completions import CompletionFields

USER = {"role": "user", "content": "Hi"}


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(unknown_fields, "_logged", set())


def beside(fields):
    return parse_lenient_job({"prompt": "Hi"} | fields)


def nested(fields):
    return parse_lenient_job({"prompt": "Hi", "sampling_params": fields})


def chat(fields):
    own, native = ChatFields.split({"messages": [USER]} | fields)
    return parse_lenient_job(native | own.job_fields())


def completion(fields):
    return beside(CompletionFields.split({"prompt": "Hi"} | fields)[1])


lenient = pytest.mark.parametrize("read", [beside, nested, chat, completion])


@lenient
def test_unknown_fields_change_nothing_and_are_logged_once(read, caplog):
    known = {"max_tokens": 5, "response_format": {"type": "json_object"}}
    extra = {"batch_size": 4, "use_openai_format": True, "top_a": 0, "max_new_tokens": 5}
    extra |= {"response_format": {"type": "json_object", "flavour": 1}, "temprature": None}
    for _ in range(3):
        assert read(known | extra | {"watermarking": False}) == read(known)
    names = [record.args[0] for record in caplog.records]
    assert sorted(names) == [
        "batch_size", "flavour", "max_new_tokens", "top_a", "use_openai_format", "watermarking",
    ]  # fmt: skip


@lenient
@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"temprature": 1}, "temprature: unknown field; the nearest known one is temperature"),
        ({"maxTokens": 1}, "maxTokens: .* is max_tokens$"),
        ({"max_new_tokens": 1}, "max_new_tokens: .* is max_tokens$"),
        ({"top_q": 1}, "top_q: .* is top_k or top_p$"),
        ({"structured_outputs": {"regexp": "a"}}, r"structured_outputs\.regexp: .* is regex$"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag: is not supported"),
        ({"thinking_token_budget": 10}, "thinking_token_budget: is not supported; "),
        ({"chat_template": "{{ 1 }}"}, "chat_template: is not supported; .*CUSTOM_CHAT_TEMPLATE"),
        ({f"x{at}": 1 for at in range(limits.MAX_UNKNOWN_FIELDS + 1)}, "x0: .* over 128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_silently_change_the_answer_is_refused(read, fields, error):
    with pytest.raises(RequestError, match=error):
        read(fields)


def test_the_log_has_no_text_of_a_callers_and_is_bounded(caplog):
    beside({"my name is Ann": 1, "sk_4eC39HqLyjWDarjtT1zdp7dc": 1, "ann@example.com": 1, 7: 1})
    assert [record.args[0] for record in caplog.records] == ["(name withheld)"]
    rng = random.Random(0)
    for _ in range(400):
        beside({"".join(rng.choices(string.ascii_lowercase, k=20)): 1})
    assert len(caplog.records) == 256
    assert "no more" in caplog.messages[-1]


def test_messages_and_sampling_params_overrule_as_in_worker_vllm():
    job = beside({"messages": [USER], "n": 2, "sampling_params": {"n": 3, "stream": True}})
    assert (job.prompts, job.params.n, job.stream) == ([Chat([USER], {})], 3, False)


@pytest.mark.parametrize("name", ["batch_size", "do_sample", "typical_p", "id", "m"])
def test_a_native_job_refuses_a_far_name_with_no_hint(name):
    with pytest.raises(RequestError, match=f"^{name}: unknown field$"):
        parse_job({"prompt": "Hi", name: 1})


def test_any_one_slip_in_a_name_is_traced_to_it():
    rng, known = random.Random(0), SamplingFields.field_names()
    for name in sorted(known - {"n"}):
        at = rng.choice([at for at in range(len(name) - 1) if "_" not in name[at : at + 2]])
        head, own, next_, tail = name[:at], name[at], name[at + 1], name[at + 2 :]
        for middle in (next_, own + "z" + next_, "z" + next_, next_ + own):
            assert name in near_names(head + middle + tail, known)


def test_slips_are_counted_as_the_textbook_distance_counts_them():
    @cache
    def distance(a, b):
        if not (a and b):
            return len(a + b)
        costs = [distance(a[:-1], b) + 1, distance(a, b[:-1]) + 1]
        costs.append(distance(a[:-1], b[:-1]) + (a[-1] != b[-1]))
        if len(a) > 1 and a[-2:] == b[:-3:-1]:
            costs.append(distance(a[:-2], b[:-2]) + 1)
        return min(costs)

    rng = random.Random(0)
    for _ in range(2000):
        a, b = ("".join(rng.choices("abc", k=rng.randrange(6))) for _ in range(2))
        for slips in range(3):
            assert _is_within(a, b, slips) == (distance(a, b) <= slips)
