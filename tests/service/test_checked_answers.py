"""No interface returns a finished answer that breaks its schema."""

import asyncio
import json
import logging

import psutil
import pytest

from prong import LLM, RequestError
from prong.handler import make_handler
from prong.serving import Serving
from tests.openai.conftest import TEMPLATE
from tests.support.models import write_tiny_model
from tests.support.processors import LISTED

TAGS = {
    "type": "object",
    "properties": {"tags": {"type": "array", "uniqueItems": True}},
    "required": ["tags"],
}
GOOD, BAD = '{"tags": ["SECRET", "b"]}', '{"tags": ["SECRET", "SECRET"]}'
BREAKS = "breaks the schema's uniqueItems at /tags"
FORMAT = {"type": "json_schema", "json_schema": {"name": "tags", "schema": TAGS}}
CHAT = [{"role": "user", "content": "Hi"}]
LOOSE = {"type": "object", "properties": {"user": {"type": "string", "pattern": "^(?!root)"}}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(model):
    options = {"chat_template": TEMPLATE, "logits_processors": LISTED.split(",")}
    with LLM(model, device="cpu", kv_cache_tokens=4096, **options) as llm:
        yield llm


@pytest.fixture(autouse=True)
def no_text_is_logged(caplog, capfd):
    caplog.set_level(logging.DEBUG)
    yield
    logged = [record.getMessage() for record in caplog.get_records("call")]
    assert "SECRET" not in "".join([*logged, *capfd.readouterr()])


def saying(llm, text):
    tokenizer = llm.engine.tokenizer
    token_ids = [*tokenizer.encode(text, framed=False), min(tokenizer.eos_ids)]
    return {"logits_processors": [{"name": "Say", "kwargs": {"token_ids": token_ids}}], "seed": 0}


def handle(llm, job):
    """All that the worker sends, as one text."""

    async def collect():
        handler = make_handler(llm.engine, serving=Serving(tool_parser="hermes"))
        return [chunk async for chunk in handler({"input": job})]

    return json.dumps(asyncio.run(collect())).replace("\\", "")


def call(llm, route, text, **body):
    body |= saying(llm, text) | {"max_tokens": 200}
    return handle(llm, {"openai_route": f"/v1/{route}", "openai_input": body})


def tool(name, parameters, strict=False):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def called(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


async def gathered(chunks):
    return [chunk async for chunk in chunks]


METHODS = {
    "generate": lambda llm, job: [llm.generate("a", **job)],
    "stream": lambda llm, job: list(llm.stream("a", **job)),
    "generate_async": lambda llm, job: [asyncio.run(llm.generate_async("a", **job))],
    "stream_async": lambda llm, job: asyncio.run(gathered(llm.stream_async("a", **job))),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"n": 3},
        {"best_of": 2},
        {"use_beam_search": True, "best_of": 2},
        {"include_stop_str_in_output": True, "skip_special_tokens": False},
    ],
    ids=lambda mode: next(iter(mode), "plain"),
)
def test_the_python_api(llm, method, mode):
    job = mode | {"guided_json": TAGS, "max_tokens": 60}
    chunks = METHODS[method](llm, job | saying(llm, GOOD))
    first = [choice for chunk in chunks for choice in chunk if choice["index"] == 0]
    assert "".join(choice["text"] for choice in first).startswith(GOOD)
    assert first[-1]["finish_reason"] == "stop"
    with pytest.raises(RequestError) as caught:
        METHODS[method](llm, job | saying(llm, BAD))
    assert str(caught.value) == f"guided_json: the answer {BREAKS}"


def test_every_choice_is_checked(llm):
    pair = {"items": {"enum": [1, 2, 3]}, "type": "array", "minItems": 2, "maxItems": 2}
    verdicts = set()
    for seed in range(12):
        job = {"n": 2, "seed": seed, "temperature": 100, "max_tokens": 200}
        choices = llm.generate("a", guided_json=pair, **job)
        verdicts.add(unique := tuple(len({*json.loads(each["text"])}) == 2 for each in choices))
        if all(unique):
            assert llm.generate("a", guided_json=pair | {"uniqueItems": True}, **job) == choices
        else:
            with pytest.raises(RequestError, match="uniqueItems"):
                llm.generate("a", guided_json=pair | {"uniqueItems": True}, **job)
    assert verdicts >= {(True, True), (True, False)}


def test_only_an_answer_that_was_cut_short_goes_unchecked(llm):
    job = {"guided_json": TAGS} | saying(llm, BAD)
    for cut in ({"max_tokens": 5}, {"stop": "]"}):
        [choice] = llm.generate("a", **job, **cut)
        assert choice["text"] == BAD[: len(choice["text"])] != BAD
    whole = {"max_tokens": len(llm.engine.tokenizer.encode(BAD, framed=False))}
    for late in (whole, {"stop": "}", "include_stop_str_in_output": True}):
        with pytest.raises(RequestError, match=BREAKS):
            llm.generate("a", **job, **late)
    number = {"guided_json": {"type": "integer", "minimum": 100}} | saying(llm, "173")
    assert llm.generate("a", stop="3", **number)[0]["text"] == "17"


@pytest.mark.parametrize("stream", [False, True])
def test_native_jobs(llm, stream):
    job = {"prompt": "a", "structured_outputs": {"json": TAGS}, "stream": stream}
    assert '"finish_reason": "stop"' in handle(llm, job | saying(llm, GOOD))
    sent = handle(llm, job | saying(llm, BAD))
    assert f"structured_outputs: the answer {BREAKS}" in sent
    assert '"stop"' not in sent


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "before"),
    [
        ("completions", {"prompt": ["a", "b"]}, ""),
        ("chat/completions", {"messages": CHAT}, ""),
        ("chat/completions", {"messages": CHAT, "reasoning_effort": "low"}, "[1, 1]</think>\n"),
        ("chat/completions", {"messages": CHAT, "tools": [tool("login", LOOSE)]}, ""),
    ],
    ids=["completions", "chat", "reasoning", "tools"],
)
def test_response_format(llm, route, body, before, stream):
    body = body | {"response_format": FORMAT, "stream": stream}
    sent = call(llm, route, before + GOOD, **body)
    assert '"stop"' in sent and "error" not in sent
    sent = call(llm, route, before + BAD, **body)
    assert f"response_format: the answer {BREAKS}" in sent
    assert '"stop"' not in sent


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_strict_tool_beside_a_loose_one(llm, choice, stream):
    tools = [tool("label", TAGS, strict=True), tool("login", LOOSE)]
    body = {"messages": CHAT, "tools": tools, "tool_choice": choice, "stream": stream}
    both = called("login", '{"user": "ada"}') + called("label", GOOD)
    sent = call(llm, "chat/completions", both, **body)
    assert '"login"' in sent and '"label"' in sent and "error" not in sent
    for text, problem in [
        (called("label", GOOD) + called("label", BAD), f"label {BREAKS}"),
        (called("login", '{"user": "root"}'), "login breaks the schema's pattern at /user"),
    ]:
        sent = call(llm, "chat/completions", text, **body)
        assert f"tools: the call of {problem}" in sent
        assert '"finish_reason":"tool_calls"' not in sent.replace(" ", "")


@pytest.mark.parametrize("broken", [{"pattern": "("}, {"$ref": "#/absent"}, {"type": "str"}])
def test_a_refusal_names_the_tool_or_the_field_that_was_sent(llm, broken):
    schema = {"properties": {"a": broken}}
    tools = [tool("label", TAGS, strict=True), tool("login", schema)]
    sent = call(llm, "chat/completions", "", messages=CHAT, tools=tools)
    assert '"message":"tools: in the parameters of login, ' in sent
    response = {"type": "json_schema", "json_schema": {"schema": schema}}
    sent = call(
        llm, "chat/completions", "", messages=CHAT, tools=tools[:1], response_format=response
    )
    assert '"param":"response_format"' in sent
    sent = call(llm, "chat/completions", "", messages=CHAT, tools=tools[:1], guided_regex="(")
    assert '"param":"guided_regex"' in sent


def test_a_forced_call_may_escape_a_letter(llm):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    text = called("weather", r'{"city": "Z\u00fcrich"}')
    body = {"messages": CHAT, "tools": [tool("weather", city)], "tool_choice": "required"}
    assert '{"city": "Zu00fcrich"}' in call(llm, "chat/completions", text, **body)


def test_the_checking_process_starts_with_the_first_schema_and_ends_with_the_engine(model):
    def children():
        return {child.pid for child in psutil.Process().children()}

    before = children()
    with LLM(model, device="cpu", kv_cache_tokens=256) as llm:
        llm.generate("a", guided_regex="a")
        without = children()
        llm.generate("a", guided_json={"const": 1})
        assert len(children() - without) == 1
    assert children() <= before


def test_a_closed_engine_starts_no_checking_process(model):
    before = psutil.Process().children()
    llm = LLM(model, device="cpu", kv_cache_tokens=256)
    llm.close()
    with pytest.raises(RequestError, match="it was closed"):
        llm.generate([1], guided_json={"const": 1})
    assert set(psutil.Process().children()) <= set(before)
