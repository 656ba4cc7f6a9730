"""`/v1/messages` by Anthropic's own client, over HTTP and through the queue."""

import uuid
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message

from prong.anthropic.message_fields import MessageFields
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

MODEL = "Org/Tiny"
ASK = [{"role": "user", "content": "Name a colour."}]
TOOLS = [{"name": name, "input_schema": CITY} for name in "ab"]
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(scope="module")
def messages(client):
    url = str(client.base_url).removesuffix("/v1/")
    with anthropic.Anthropic(base_url=url, api_key="sesame", max_retries=0) as own:
        yield own.messages


def stable(message):
    content = [block.to_dict(exclude_none=True) | {"id": None} for block in message.content]
    return message.to_dict(exclude_none=True) | {"id": None, "content": content}


@pytest.fixture
def send(messages):
    """A reply that has passed Anthropic's types, and that the client rebuilds from its stream."""

    def create(chat=ASK, extra_body=None, max_tokens=200, **fields):
        def body():
            extra = {"seed": 3, "cache_salt": uuid.uuid4().hex} | (extra_body or {})
            return {"model": MODEL, "messages": chat, "max_tokens": max_tokens, "extra_body": extra}

        raw = messages.with_raw_response.create(**body(), **fields)
        whole = Message.model_validate_json(raw.http_response.content, strict=True)
        with messages.stream(**body(), **fields) as stream:
            kinds = [event.type for event in stream]
            assert stable(stream.get_final_message()) == stable(whole)
        blocks = ["content_block_start", "content_block_stop"] * len(whole.content)
        frame = [kind for kind in kinds if kind.endswith(("_start", "_stop"))]
        assert frame == ["message_start", *blocks, "message_stop"]
        return whole

    return create


def calls(reply):
    return [(block.name, block.input) for block in reply.content if block.type == "tool_use"]


def test_the_text_and_usage_are_the_native_ones(send, native):
    chat = [{"role": "system", "content": "Be brief."}, *ASK]
    [expected] = native.generate(messages=chat, max_tokens=20, seed=3, top_k=50)
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1f"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    reply = send(system=system, max_tokens=20, metadata={"user_id": "u"}, extra_body={"top_k": 50})
    assert (reply.content[0].text, reply.stop_reason) == (expected["text"], "max_tokens")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (*expected["usage"].values(),)


def test_a_two_turn_tool_loop(client, messages, send, saying, tokenizer):
    fields = {"tools": TOOLS, "system": "Be brief."}
    first = send(extra_body=saying(BOTH_CALLS), **fields)
    assert (first.content[0].thinking, first.content[1].text) == ("Ask both.", "I will.")
    assert calls(first) == [("a", {"city": "Oslo"}), ("b", {"city": "Rome"})]
    assert first.stop_reason == "tool_use"
    assert first.usage.output_tokens_details.thinking_tokens == len(tokenizer.encode(THOUGHT))

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": said}
        for call, said in zip(
            first.content[2:], ("rain", [{"type": "text", "text": "sun"}]), strict=True
        )
    ]
    chat = [*ASK, first.to_param(), {"role": "user", "content": results}]
    second = send(chat, max_tokens=8, **fields)
    prompt = tokenizer.apply_chat_template(after_both_calls(), tools=CHAT_TOOLS)["input_ids"]
    same = client.completions.create(model=MODEL, prompt=prompt, max_tokens=8, seed=3)
    assert second.content[0].text == same.choices[0].text
    counted = messages.count_tokens(model=MODEL, messages=chat, **fields)
    assert second.usage.input_tokens == counted.input_tokens == len(prompt)


def test_earlier_thinking_reaches_the_chat():
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "x"}]
    fields = MessageFields.parse({"messages": [{"role": "assistant", "content": blocks}, *ASK]})
    assert fields.chat_body()["messages"][0]["reasoning"] == "Hm."


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ({"type": "tool", "name": "b"}, ["b"]),
        ({"type": "any"}, ["a", "b"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["a"]),
        ({"type": "none"}, []),
    ],
)
def test_the_choice_of_tools(send, saying, choice, called):
    said = saying(f"{call_text('a', 'Oslo')}\n{call_text('b', 'Rome')}")
    reply = send(tools=TOOLS, tool_choice=choice, thinking={"type": "disabled"}, extra_body=said)
    assert [name for name, _ in calls(reply)] == called


def test_a_call_that_is_cut_off_is_no_valid_call(send, saying, tokenizer):
    said = call_text("a", "Oslo")
    cut = len(tokenizer.encode(said[: said.index("Oslo")]))
    reply = send(tools=TOOLS, max_tokens=cut, extra_body=saying(said))
    assert (calls(reply), reply.stop_reason) == (
        [("a", {"INVALID_JSON": '{"city": "'})],
        "max_tokens",
    )


def test_a_last_message_of_the_assistants_is_continued(client, send, tokenizer):
    chat = [*ASK, {"role": "assistant", "content": "The colour is"}]
    prompt = tokenizer.apply_chat_template(chat, continue_final_message=True)["input_ids"]
    same = client.completions.create(model=MODEL, prompt=prompt, max_tokens=8, seed=3)
    assert send(chat, max_tokens=8).content[0].text == same.choices[0].text


def test_a_stop_sequence_is_named(send, saying):
    reply = send(stop_sequences=["%b"], extra_body=saying(f"{THOUGHT}Red%b blue"))
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "%b")
    assert reply.content[1].text == "Red"


def test_thinking_can_be_left_out(send, saying):
    thinking = {"type": "adaptive", "display": "omitted"}
    reply = send(thinking=thinking, extra_body=saying("Hm.\n</think>\n\nRed"))
    assert ([block.text for block in reply.content], reply.stop_reason) == (["Red"], "end_turn")


def test_thinking_and_then_a_structured_answer(messages, saying):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Rome"]

    fields = {"model": MODEL, "messages": ASK, "max_tokens": 200, "output_format": Place}
    fields["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    fields["extra_body"] = saying("Hm.\n</think>\n\nNo JSON at all")
    with messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    for reply in (messages.parse(**fields), streamed):
        assert reply.content[0].thinking == "Hm." and isinstance(reply.parsed_output, Place)


def test_cached_tokens_are_counted_apart(messages):
    fields = {"model": MODEL, "system": "Be brief. " * 10, "messages": ASK, "max_tokens": 1}
    fields["extra_body"] = {"cache_salt": uuid.uuid4().hex}
    first = messages.create(**fields).usage
    second = next(iter(messages.create(stream=True, **fields))).message.usage
    assert first.cache_read_input_tokens == 0 and 0 < second.input_tokens <= 16
    assert second.input_tokens + second.cache_read_input_tokens == first.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_has_anthropics_form(messages, stream):
    def asking(*content):
        return {"messages": [{"role": "user", "content": content}]}

    result = {"type": "tool_result", "tool_use_id": "c", "content": [PICTURE]}
    for fields, words in [
        (asking(PICTURE), "messages[0].content[0]: this model takes no images"),
        (asking(result), "messages[0].content[0].content[0]: this model takes no images"),
        (asking({"type": "tool_use"}), "cannot be in a message of the user"),
        (asking({"type": "text", "text": "a " * 3000}), "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "web_search_20250305"),
        ({"output_config": {"fromat": {}}}, "output_config.fromat: unknown field; the nearest"),
        ({"tools": [{"name": "a", "inputSchema": {}}]}, "tools[0].inputSchema: unknown field; the"),
        ({"tools": [{"name": "a", "parameters": {}}]}, "tools[0].parameters: is called input_sch"),
        ({"container": "c"}, "container: is not supported"),
        ({"stop_sequences": [5]}, "stop_sequences: should be a string"),
    ]:
        body = {"model": MODEL, "messages": ASK, "max_tokens": 1, "stream": stream} | fields
        with pytest.raises(anthropic.APIStatusError) as raised:
            list(messages.create(**body))
        error = raised.value.body["error"]
        assert (raised.value.body["type"], error["type"]) == ("error", "invalid_request_error")
        assert words in error["message"]


def test_an_error_ends_a_stream_that_has_begun(messages, saying):
    fields = {"model": MODEL, "messages": ASK, "max_tokens": 200, "extra_body": saying(REPEATS)}
    config = {"format": {"type": "json_schema", "schema": UNIQUE}}
    stream = messages.create(output_config=config, stream=True, **fields)
    assert next(stream).type == "message_start"
    with pytest.raises(anthropic.APIStatusError, match=r"output_config\.format: .*uniqueItems"):
        list(stream)


def test_a_wrong_key_is_anthropics_own_error(server):
    with (
        anthropic.Anthropic(base_url=server.url, api_key="barley") as wrong,
        pytest.raises(anthropic.AuthenticationError) as raised,
    ):
        wrong.messages.count_tokens(model=MODEL, messages=ASK)
    assert raised.value.body["error"]["type"] == "authentication_error"
