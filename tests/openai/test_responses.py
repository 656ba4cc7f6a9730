"""`/v1/responses` by OpenAI's own client, over HTTP and through the queue."""

import json
import uuid
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from prong.openai.response_fields import ResponseFields
from tests.openai.said import (
    BOTH_CALLS,
    CHAT_TOOLS,
    CITY,
    REPEATS,
    THOUGHT,
    UNIQUE,
    after_both_calls,
    call_text,
)

MODEL, ASK = "Org/Tiny", "Name a colour."
TOOLS = [{"type": "function", "name": name, "parameters": CITY} for name in "ab"]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,"}
# These differ from call to call, or are the client's own.
UNSTABLE = {"id", "call_id", "created_at", "cached_tokens", "parsed", "parsed_arguments"}


def stable(value):
    if isinstance(value, dict):
        return {k: stable(v) for k, v in value.items() if k not in UNSTABLE and v is not None}
    return [*map(stable, value)] if isinstance(value, list) else value


@pytest.fixture
def respond(client):
    """A reply that has passed OpenAI's types, and that the client rebuilds from its stream."""

    def create(items=ASK, extra_body=None, **fields):
        fields |= {"model": MODEL, "input": items, "extra_body": {"seed": 3} | (extra_body or {})}
        raw = client.responses.with_raw_response.create(**fields)
        whole = Response.model_validate_json(raw.content, strict=True)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].type == f"response.{whole.status}"
        assert stable(events[-1].response.to_dict(warnings=False)) == stable(whole.to_dict())
        texts, done = {}, []
        for event in events:
            EVENT.validate_python(event.to_dict(warnings=False))
            if event.type.endswith(".delta"):
                texts[event.output_index] = texts.get(event.output_index, "") + event.delta
                assert getattr(event, "snapshot", None) in (None, texts[event.output_index])
            elif event.type == "response.output_item.done":
                done.append(event.item.to_dict())
        assert stable(done) == stable(whole.to_dict()["output"])
        assert [texts.get(at, "") for at in range(len(done))] == [*map(text_of, whole.output)]
        return whole

    return create


def text_of(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


def calls(reply):
    return [(c.name, json.loads(c.arguments)) for c in reply.output if c.type == "function_call"]


def test_the_text_and_usage_are_the_native_ones(respond, native):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": ASK}]
    [expected] = native.generate(messages=messages, max_tokens=20, seed=3, top_k=50)
    reply = respond(
        instructions="Be brief.",
        max_output_tokens=20,
        store=True,
        metadata={"a": "b"},
        include=["reasoning.encrypted_content"],
        extra_body={"top_k": 50, "client_metadata": {}},
    )
    assert (reply.output_text, reply.metadata) == (expected["text"], {"a": "b"})
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (*expected["usage"].values(),)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.output[0].status == "incomplete"


def test_a_two_turn_tool_loop(client, respond, saying, tokenizer):
    fields = {"tools": TOOLS, "instructions": "Be brief."}
    first = respond(extra_body=saying(BOTH_CALLS), **fields)
    assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
    assert (text_of(first.output[0]), first.output_text) == ("Ask both.", "I will.")
    assert calls(first) == [("a", {"city": "Oslo"}), ("b", {"city": "Rome"})]
    assert first.usage.output_tokens_details.reasoning_tokens == len(tokenizer.encode(THOUGHT))

    items = [{"role": "user", "content": [{"type": "input_text", "text": ASK}]}, *first.output]
    for call, result in zip(first.output[2:], ("rain", "sun"), strict=True):
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    second = respond(items, max_output_tokens=8, **fields)
    prompt = tokenizer.apply_chat_template(after_both_calls(), tools=CHAT_TOOLS)["input_ids"]
    same = client.completions.create(model=MODEL, prompt=prompt, max_tokens=8, seed=3)
    assert second.output_text == same.choices[0].text
    counted = client.responses.input_tokens.count(model=MODEL, input=items, **fields)
    assert second.usage.input_tokens == counted.input_tokens == len(prompt)


def test_earlier_reasoning_reaches_the_chat():
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "One."}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "2"}]},
        {"type": "function_call", "call_id": "c", "name": "a", "arguments": "{}"},
    ]
    [message] = ResponseFields.parse({"input": items}).chat_body()["messages"]
    assert (message["reasoning"], message["tool_calls"][0]["id"]) == ("One.\n2", "c")


@pytest.mark.parametrize(
    ("fields", "called"),
    [
        ({"tool_choice": {"type": "function", "name": "b"}}, ["b"]),
        ({"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": TOOLS[:1]},
          "parallel_tool_calls": False}, ["a"]),
        ({"parallel_tool_calls": False}, ["a"]),
        ({"tool_choice": "none"}, []),
    ],
)  # fmt: skip
def test_the_choice_of_tools(respond, saying, fields, called):
    said = saying(f"{call_text('a', 'Oslo')}\n{call_text('b', 'Rome')}")
    reply = respond(tools=TOOLS, reasoning={"effort": "none"}, extra_body=said, **fields)
    assert [name for name, _ in calls(reply)] == called


def test_reasoning_and_then_a_structured_answer(client, saying):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Rome"]

    fields = {"model": MODEL, "input": ASK, "text_format": Place, "reasoning": {"effort": "low"}}
    fields["extra_body"] = saying("Hm.\n</think>\n\nNo JSON at all")
    whole = client.responses.parse(**fields)
    with client.responses.stream(**fields) as stream:
        streamed = stream.get_final_response()
    for reply in (whole, streamed):
        assert text_of(reply.output[0]) == "Hm." and isinstance(reply.output_parsed, Place)


def test_cached_tokens_are_counted(client):
    fields = {"model": MODEL, "input": ASK * 10, "max_output_tokens": 1}
    fields["extra_body"] = {"cache_salt": uuid.uuid4().hex}
    first, second = (client.responses.create(**fields).usage for _ in range(2))
    assert first.input_tokens_details.cached_tokens == 0
    assert second.input_tokens_details.cached_tokens == (second.input_tokens - 1) // 16 * 16 > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_names_its_field(client, stream):
    for fields, param, words in [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "nothing is stored"),
        ({"conversation": "c"}, "conversation", "nothing is stored"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "item_reference"),
        ({"background": True}, "background", "not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "web_search"),
        ({"input": [{"role": "user", "content": [PICTURE]}]}, "input[0].content[0]", "no images"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id", "string"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "'low'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "required"),
        ({"text": {"fromat": {"type": "json_object"}}}, "text.fromat", "known one is format"),
        ({"reasoning": {"efort": "low"}}, "reasoning.efort", "known one is effort"),
        ({"tools": [{"type": "function", "name": "a", "strcit": 1}]}, "tools[0].strcit", "strict"),
        ({"extra_body": {"n": 2}}, "n", "not supported"),
        ({"extra_body": {"instruction": "a"}}, "instruction", "instructions"),
        ({"input": []}, "input", "required"),
    ]:
        with pytest.raises(openai.APIError) as raised:
            list(client.responses.create(**{"input": ASK, "stream": stream} | fields))
        assert raised.value.param == param and words in raised.value.body["message"]


def test_an_error_ends_a_stream_that_has_begun(client, saying):
    text = {"format": {"type": "json_schema", "name": "a", "schema": UNIQUE}}
    stream = client.responses.create(input=ASK, text=text, stream=True, extra_body=saying(REPEATS))
    assert next(stream).type == "response.created"
    with pytest.raises(openai.APIError, match="uniqueItems") as raised:
        list(stream)
    assert raised.value.param == "text.format"


def test_an_error_event_has_the_next_sequence_number(client, saying):
    text = {"format": {"type": "json_schema", "name": "a", "schema": UNIQUE}}
    fields = {"input": ASK, "text": text, "stream": True, "extra_body": saying(REPEATS)}
    with client.responses.with_streaming_response.create(**fields) as reply:
        events = [json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data:")]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "error")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_nothing_can_be_retrieved(client):
    with pytest.raises(openai.APIError, match="nothing is stored"):
        client.responses.retrieve("resp_1")


def test_a_long_input_is_refused_or_truncated(client):
    fields = {"input": "secret " * 1000, "max_output_tokens": 2}
    with pytest.raises(openai.APIError) as raised:
        client.responses.create(**fields)
    assert raised.value.code == "context_length_exceeded"
    usage = client.responses.create(truncation="auto", **fields).usage
    assert (usage.input_tokens, usage.output_tokens) == (2046, 2)
