"""The table of limits is the code's, and a job past each limit is refused."""

import asyncio
import random
import threading

import pytest

from prong import LLM, RequestError
from prong.engine import output_stream as reply
from prong.engine import request
from prong.engine.constraints import limits as structure_limits
from prong.engine.constraints import time_allowance
from prong.engine.constraints.catalogue import CatalogueConstraint
from prong.engine.search import host_work
from prong.engine.text import long_text, tokenizer
from prong.handler import make_handler
from prong.jobs import limits
from prong.serving import Serving
from tests.support.models import write_tiny_model
from tests.support.worker import ROOT

CHAT = [{"role": "user", "content": "Hello"}]
LIMITS = {
    name.removeprefix("MAX_"): value
    for module in (limits, request, structure_limits, tokenizer, long_text, reply, host_work)
    for name, value in vars(module).items()
    if name.startswith("MAX_")
}


def wide(count):
    return {"guided_json": {"properties": {str(at): {} for at in range(count)}}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def call(route, **body):
    return {"route": f"/v1/{route}", "body": body}


def tools(*schemas):
    listed = [{"name": f"f{at}", "parameters": each} for at, each in enumerate(schemas)]
    return [{"type": "function", "function": each} for each in listed]


# By limit: the field that is blamed, and a job of a given size.
JOBS = {
    "STOPS": ("stop", lambda n: {"stop": ["a"] * n}),
    "STOP_CHARS": ("stop", lambda n: {"stop": "a" * n}),
    "BAD_WORDS": ("bad_words", lambda n: {"bad_words": ["a"] * n}),
    "FORCED_GROUPS": ("force_words", lambda n: {"force_words": ["a"] * n}),
    "FORCED_ALTERNATIVES": ("force_words", lambda n: {"force_words": [["a"] * n]}),
    "PHRASE_CHARS": ("bad_words", lambda n: {"bad_words": "a" * n}),
    "PROCESSOR_CALLS": ("logits_processors", lambda n: {"logits_processors": [{"name": "A"}] * n}),
    "TOKEN_IDS": ("prompt", lambda n: {"prompt": [1] * n}),
    "TOKEN_SET": ("stop_token_ids", lambda n: {"stop_token_ids": [1] * n}),
    "TRUNCATED_PROMPT_CHARS": (
        "prompt",
        lambda n: {"prompt": "a" * n, "truncate_prompt_tokens": 9},
    ),
    "CALL_CHOICES": ("prompt", lambda n: call("completions", prompt=["a"] * n)),
    "CALL_TOKENS": ("prompt", lambda n: call("completions", prompt=[[1] * 1000] * -(-n // 1000))),
    "TOOLS": ("tools", lambda n: call("chat/completions", messages=CHAT, tools=tools(*[{}] * n))),
    "OPTIONS": ("guided_choice", lambda n: {"guided_choice": ["a"] * n}),
    "OPTION_CHARS": ("guided_choice", lambda n: {"guided_choice": ["a" * n]}),
    "JSON_DEPTH": ("guided_json", lambda n: {"guided_json": nested(n)}),
    "JSON_VALUES": ("guided_json", lambda n: {"guided_json": {"enum": [1] * n}}),
    "CHOICES": ("n", lambda n: {"n": n}),
    "TOP_LOGPROBS": ("logprobs", lambda n: {"logprobs": n}),
    "BIAS_ENTRIES": ("logit_bias", lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    "GRAMMAR_CHARS": ("guided_regex", lambda n: {"guided_regex": "a" * n}),
    "GBNF_RULES": ("guided_grammar", lambda n: {"guided_grammar": 'a ::= "a"\n' * n}),
    "OPTIONAL_PARTS": ("guided_regex", lambda n: {"guided_regex": "a?" * n}),
    "PROPERTIES": ("guided_json", wide),
    "OPTIONAL_PROPERTIES": ("guided_json", wide),
}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("model"))
    template = "{{ tools | tojson if tools }}{{ messages[0].content * (times or 1) }}"
    with LLM(folder, device="cpu", kv_cache_tokens=4096, chat_template=template) as llm:
        yield llm


def handle(llm, job, **options):
    async def collect():
        return [chunk async for chunk in make_handler(llm.engine, **options)({"input": job})]

    return asyncio.run(collect())


def test_the_table_has_every_limit_and_no_other_number():
    rows = (ROOT / "docs/limits.md").read_text().splitlines()
    cells = " ".join(row.split("|")[2] for row in rows if row.startswith("|"))
    shown = sorted(int(word.replace(",", "")) for word in cells.split() if word[0].isdigit())
    expected = [
        n // 10**6 if name.endswith("BYTES") else 1000 * n if n < 1 else n
        for name, n in LIMITS.items()
    ]
    expected += [1000 * time_allowance.A_MASK, 1000 * time_allowance.MOST_SAVED]
    # It holds for both bad_words and force_words.
    assert shown == sorted([*expected, limits.MAX_PHRASE_CHARS])


@pytest.mark.parametrize("name", JOBS)
def test_one_more_is_refused_with_the_field_and_the_limit(llm, name):
    field, make = JOBS[name]
    job = make(LIMITS[name] + 1)
    [chunk] = handle(llm, job if "route" in job else {"prompt": "a"} | job)
    assert chunk["error"].removeprefix('{"error":{"message":"').startswith(field)
    assert str(LIMITS[name]) in chunk["error"].replace(",", "")


def test_what_a_template_blows_up_is_refused_before_it_is_tokenised(llm):
    [chunk] = handle(llm, {"messages": CHAT, "chat_template_kwargs": {"times": 10**6}})
    assert chunk["error"].startswith("messages: 5000000 characters cannot fit")


@pytest.mark.parametrize("job", [{"messages": CHAT}, call("chat/completions", messages=CHAT)])
def test_no_chat_is_rendered_on_the_event_loop(llm, monkeypatch, job):
    threads = set()

    def render(*_, **__):
        threads.add(threading.current_thread())
        return "a" * 10**6

    monkeypatch.setattr(llm.engine.tokenizer, "render_chat", render)
    assert "cannot fit" in handle(llm, job)[0]["error"]
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("tool", "response", "choice", "field"),
    [
        ({"not": {}}, None, "required", "tools"),
        ({"minProperties": "5"}, None, "required", "tools"),
        ({"not": {}}, {}, "required", "tools"),
        ({"not": {}}, {}, "auto", "tools"),
        ({}, {"not": {}}, "auto", "guided_json"),
        ({}, {"not": {}}, "none", "guided_json"),
    ],
)
def test_a_grammars_error_names_its_source(llm, tool, response, choice, field):
    job = call(
        "chat/completions",
        messages=CHAT,
        tools=tools(tool),
        tool_choice=choice,
        guided_json=response,
    )
    [chunk] = handle(llm, job, serving=Serving(tool_parser="hermes"))
    assert f'"param":"{field}"' in chunk["error"]


def test_an_unstreamed_job_fails_when_it_outgrows_the_queue(llm, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESULT_BYTES", 50_000)
    job = {"prompt": "a", "n": 2, "max_tokens": 2000, "logprobs": 20, "logit_bias": {2: -100}}
    before = llm.engine.stats().generated_tokens
    [chunk] = handle(llm, job, through_queue=True)
    assert chunk["error"].startswith("output: ")
    assert llm.engine.stats().generated_tokens - before < 2000


@pytest.mark.parametrize("search", [{"n": 2}, {"best_of": 3}, {"beam_width": 3, "stream": True}])
def test_a_call_fails_when_it_holds_back_too_much(llm, monkeypatch, search):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 2000)
    fields = {"max_tokens": 500, "logit_bias": {2: -100}} | search
    before = llm.engine.stats().generated_tokens
    *_, chunk = handle(llm, call("completions", prompt=["a", "b"], **fields), through_queue=True)
    assert "output: the output held back" in chunk["error"]
    assert llm.engine.stats().generated_tokens - before < 300
    # A caller in the same process spends its own memory.
    [choices] = handle(llm, {"prompt": "a"} | fields | {"max_tokens": 60, "stream": False})
    assert choices[0]["usage"]["output"] == 60


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [5] * 500, "n": 1024, "max_tokens": 0, "prompt_logprobs": 20},
        {"prompt": [" the" * 900] * 4, "n": 1024, "max_tokens": 0, "echo": True},
        {"prompt": "a", "n": 1024, "max_tokens": 300, "ignore_eos": True, "logprobs": 20},
    ],
)
def test_an_answer_that_must_be_too_large_is_never_run(llm, body):
    before = llm.engine.stats().prompt_tokens
    [chunk] = handle(llm, call("completions", **body), through_queue=True)
    assert '"param":"output"' in chunk["error"] and llm.engine.stats().prompt_tokens == before


@pytest.mark.parametrize("search", [{"n": 3}, {"n": 2, "best_of": 3}, {"n": 2, "beam_width": 3}])
def test_a_list_of_prompts_gets_each_ones_own_answer(llm, search):
    fields = {"seed": 1, "max_tokens": 9, "stop": "e", "no_repeat_ngram_size": 2} | search
    texts = [choice["text"] for prompt in ("a", "b b") for choice in llm.generate(prompt, **fields)]
    [reply] = handle(llm, call("completions", prompt=["a", "b b"], **fields))
    assert [(each["index"], each["text"]) for each in reply["choices"]] == [*enumerate(texts)]


def test_a_text_is_tokenised_only_until_it_is_too_long(llm, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW_CHARS", 1000)
    text = "".join(random.Random(0).choices("ab é\n", k=10_000))
    [chunk] = handle(llm, {"prompt": text})
    assert f"with over {llm.engine.max_model_len} tokens" in chunk["error"]
    fields = {"max_tokens": 3, "seed": 1, "prompt_logprobs": 0}
    expected = llm.generate(llm.engine.tokenizer.encode(text)[-700:], **fields)
    assert llm.generate(text, truncate_prompt_tokens=700, **fields) == expected
    ids = llm.engine.tokenizer.encode(text)
    expected = llm.generate(ids[:700], **fields)
    fields |= {"truncate_prompt_tokens": 700, "truncation_side": "right"}
    assert llm.generate(text, **fields) == llm.generate(ids, **fields) == expected


@pytest.mark.parametrize("stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [0, 2])
def test_a_choice_needs_room_for_its_longest_option_only(
    llm, monkeypatch, stopping, length_penalty
):
    options = [f"{word} {n}" * (1 + n % 3) for word in ("the", "dog") for n in range(60)]
    fields = {
        "guided_choice": options,
        "early_stopping": stopping,
        "length_penalty": length_penalty,
    }
    assert len(llm.generate("a", n=120, beam_width=120, **fields)) == 120
    found = llm.generate("a", n=6, beam_width=6, **fields)
    monkeypatch.setattr(CatalogueConstraint, "most_tokens", 10**6)
    unclipped = llm.generate("a", n=6, beam_width=6, **fields)
    assert [choice["text"] for choice in found] == [choice["text"] for choice in unclipped]
    with pytest.raises(RequestError, match="can never fit"):
        llm.generate("a", beam_width=120, **fields)


def test_a_stream_that_is_not_read_stops_generating(llm, monkeypatch):
    monkeypatch.setattr(reply, "MAX_UNREAD_BYTES", 5000)
    fields = {"max_tokens": 2000, "ignore_eos": True, "logprobs": 20, "stream": True}

    async def scenario():
        before = llm.engine.stats().generated_tokens
        chunks = make_handler(llm.engine)({"input": call("completions", prompt="a", **fields)})
        await anext(chunks)
        await llm.generate_async("b", max_tokens=60, ignore_eos=True)
        await chunks.aclose()
        return llm.engine.stats().generated_tokens - before

    assert asyncio.run(scenario()) < 120


def test_a_chats_salt_keeps_its_prefix_apart(llm):
    found, messages = [], [{"role": "user", "content": "salt and pepper " * 20}]
    for salt in "aba":
        before = llm.engine.stats().cached_prompt_tokens
        handle(llm, call("chat/completions", messages=messages, max_tokens=1, cache_salt=salt))
        found.append(llm.engine.stats().cached_prompt_tokens > before)
    assert found == [False, False, True]
