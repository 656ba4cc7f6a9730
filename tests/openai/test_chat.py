"""Chat completions by OpenAI's own client, over HTTP and through the queue."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.openai.said import CHAT_TOOLS as TOOLS
from tests.openai.said import call_text
from tests.support.worker import ROOT

ASK = [{"role": "user", "content": "Name a colour."}]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def chat(request, client):
    """A reply that has passed OpenAI's types. A stream is joined by OpenAI's own code."""

    def create(messages=ASK, **fields):
        fields |= {"model": "Org/Tiny", "messages": messages}
        if not request.param:
            raw = client.chat.completions.with_raw_response.create(**fields)
            return ChatCompletion.model_validate_json(raw.content, strict=True)
        state, options = ChatCompletionStreamState(), {"include_usage": True}
        chunks = list(client.chat.completions.create(stream=True, stream_options=options, **fields))
        for chunk in chunks:
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True))
        assert [len(chunk.choices) for chunk in chunks] == [1] * (len(chunks) - 1) + [0]
        assert len({chunk.id for chunk in chunks}) == 1
        return state.current_completion_snapshot

    return create


def calls(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


def test_choices_logprobs_and_usage_are_the_native_ones(chat, native):
    fields = {"n": 3, "seed": 4, "temperature": 0.85, "logit_bias": {"2": 4}}
    expected = native.generate(messages=ASK, max_tokens=30, logprobs=2, top_k=50, **fields)
    parts = [{"role": "user", "content": [{"type": "text", "text": ASK[0]["content"]}]}]
    reply = chat(
        parts,
        max_completion_tokens=30,
        logprobs=True,
        top_logprobs=2,
        user="u",
        metadata={"a": "b"},
        store=False,
        extra_body={"top_k": 50},
        **fields,
    )
    assert reply.model == "Org/Tiny"
    assert len({each["usage"]["output"] for each in expected}) > 1
    assert reply.usage.prompt_tokens == expected[0]["usage"]["input"]
    assert reply.usage.completion_tokens == sum(each["usage"]["output"] for each in expected)
    for choice, each in zip(reply.choices, expected, strict=True):
        assert (choice.index, choice.finish_reason) == (each["index"], each["finish_reason"])
        assert (choice.message.role, choice.message.content) == ("assistant", each["text"])
        for row, wanted in zip(choice.logprobs.content, each["logprobs"], strict=True):
            assert row.token == wanted["token"] == bytes(row.bytes).decode(errors="replace")
            assert row.logprob == pytest.approx(wanted["logprob"], abs=1e-4)
            assert [top.token for top in row.top_logprobs] == [t["token"] for t in wanted["top"]]


def test_beams(chat, native):
    expected = native.generate(messages=ASK, n=2, beam_width=4, max_tokens=5)
    reply = chat(n=2, max_tokens=5, extra_body={"beam_width": 4})
    assert [choice.message.content for choice in reply.choices] == [e["text"] for e in expected]


def test_a_two_turn_tool_loop(chat, saying, tokenizer):
    said = f"<think>\nAsk both.\n</think>\n\n{call_text('a', 'Oslo')}\n{call_text('b', 'Rome')}"
    [first] = chat(tools=TOOLS, extra_body=saying(said)).choices
    assert first.finish_reason == "tool_calls"
    assert not first.message.content
    assert first.message.reasoning == first.message.reasoning_content == "Ask both."
    assert calls(first) == [("a", {"city": "Oslo"}), ("b", {"city": "Rome"})]

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
        for call in first.message.tool_calls
    ]
    history = [*ASK, first.message.model_dump(), *results]
    second = chat(history, tools=TOOLS, extra_body=saying("Wet."))
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Wet.", "stop")
    made = [{"function": {"name": name, "arguments": value}} for name, value in calls(first)]
    plain = [*ASK, {"role": "assistant", "content": "", "tool_calls": made}, *results]
    prompt = tokenizer.apply_chat_template(plain, tools=TOOLS, return_dict=False)
    assert second.usage.prompt_tokens == len(prompt)


def test_a_call_that_is_cut_off_ends_in_length(chat, saying, tokenizer):
    said = call_text("a", "Oslo")
    tokens = len(tokenizer.encode(said.partition("slo")[0]))
    [choice] = chat(tools=TOOLS, max_tokens=tokens, extra_body=saying(said)).choices
    assert choice.finish_reason == "length"


def test_tool_choice_none_and_one_call_at_a_time(chat, saying):
    said = call_text("a", "Oslo") + call_text("b", "Rome")
    [choice] = chat(tools=TOOLS, tool_choice="none", extra_body=saying(said)).choices
    assert (choice.message.content, choice.message.tool_calls) == (said, None)
    [choice] = chat(tools=TOOLS, parallel_tool_calls=False, extra_body=saying(said)).choices
    assert calls(choice) == [("a", {"city": "Oslo"})]


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "b"}}]
)
def test_random_weights_make_a_forced_call(chat, tool_choice):
    fields = {"tool_choice": tool_choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    for choice in chat(tools=TOOLS, n=2, seed=1, **fields).choices:
        [(name, arguments)] = calls(choice)
        assert name in ("ab" if tool_choice == "required" else "b")
        assert arguments["city"] in ("Oslo", "Rome")
        assert choice.finish_reason == "tool_calls"


def test_response_format_follows_reasoning_that_the_template_opened(client, saying):
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    reply = client.chat.completions.parse(
        model="Org/Tiny",
        messages=ASK,
        response_format=Answer,
        reasoning_effort="high",
        extra_body=saying('Hm.</think>{"colour":"red"}'),
    )
    assert reply.choices[0].message.parsed == Answer(colour="red")
    assert reply.choices[0].message.reasoning == "Hm."


@pytest.mark.parametrize(
    ("fields", "content", "stop_reason"),
    [
        ({"stop": ["Q:"]}, "One\ntwo ", "Q:"),
        ({"stop": "\n"}, "One", "\n"),
        ({"stop": "Q:", "include_stop_str_in_output": True}, "One\ntwo Q:", "Q:"),
        ({"stop": "Q:", "beam_width": 2}, "One\ntwo ", "Q:"),
        ({"stop": ["</think>", ""]}, "", "</think>"),
    ],
)
def test_stop_strings_watch_the_content_alone(
    chat, saying, tokenizer, fields, content, stop_reason
):
    said = "<think>\nQ: why?\n</think>\n\nOne\ntwo Q: and a good deal more"
    reply = chat(extra_body=saying(said) | fields)
    [choice] = reply.choices
    assert (choice.message.content, choice.message.reasoning.strip()) == (content, "Q: why?")
    # OpenAI's client keeps no such field from a stream.
    assert getattr(choice, "stop_reason", stop_reason) == stop_reason
    assert choice.finish_reason == "stop"
    assert reply.usage.completion_tokens <= len(tokenizer.encode(said.partition(" and")[0]))


def test_a_stop_string_does_not_cut_a_call(chat, saying):
    said = f"Wait.\n{call_text('a', 'Oslo')}\n{call_text('b', 'Rome')}"
    [choice] = chat(tools=TOOLS, stop=["\n", "Oslo"], extra_body=saying(said)).choices
    assert calls(choice) == [("a", {"city": "Oslo"}), ("b", {"city": "Rome"})]


def test_a_stop_at_the_end_of_reasoning_makes_no_call_of_a_draft(chat, saying):
    said = f"<think>\nPerhaps {call_text('a', 'Oslo')}\n</think>\n\nNo need."
    [choice] = chat(tools=TOOLS, stop="</think>", extra_body=saying(said)).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    assert "Oslo" in choice.message.reasoning


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def test_allowed_tools_limit_the_calls_and_leave_the_prompt(chat, saying):
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "reasoning_effort": "none"}
    reply = chat(tool_choice=allowed("required", TOOLS[1]), n=3, seed=-5, **fields)
    assert [calls(choice)[0][0] for choice in reply.choices] == ["b"] * 3
    assert reply.usage.prompt_tokens == chat(max_tokens=1, **fields).usage.prompt_tokens
    fields["tool_choice"] = allowed("auto", TOOLS[1])
    assert chat(extra_body=saying("No."), **fields).choices[0].message.content == "No."
    [choice] = chat(extra_body=saying(call_text("b", "Oslo")), **fields).choices
    assert calls(choice) == [("b", {"city": "Oslo"})]
    [choice] = chat(extra_body=saying(call_text("a", "Oslo")), max_tokens=80, **fields).choices
    assert choice.message.tool_calls[0].function.name == "b"


OLD_CALL = {"name": "a", "arguments": '{"city": "Oslo"}'}


@pytest.mark.parametrize(
    ("sent", "plain"),
    [
        ({"content": [{"type": "refusal", "refusal": "I will not."}]}, {"content": "I will not."}),
        ({"content": None, "refusal": "I will not."}, {"content": "I will not."}),
        ({"function_call": OLD_CALL}, {"tool_calls": [{"function": OLD_CALL}]}),
    ],
)
def test_openais_other_spellings_reach_the_prompt(chat, sent, plain):
    first, second = (
        chat([*ASK, {"role": "assistant", **each}, *ASK], max_tokens=3, seed=1)
        for each in (sent, plain)
    )
    assert (first.usage.total_tokens, first.choices) == (second.usage.total_tokens, second.choices)


def test_the_manuals_example_runs(server, capsys):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/openai.md").read_text(), re.DOTALL)
    own = code.replace("http://127.0.0.1:8000", server.url).replace("unused", "sesame")
    assert server.url in own
    names = {}
    exec(own, names)
    assert capsys.readouterr().out == names["reply"].choices[0].message.content + "\n"


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            "messages[0].content[0]",
            "no images",
        ),
        ({"messages": []}, "messages", "should not be empty"),
        ({"top_p": 2}, "top_p", "less than or equal to 1"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"extra_body": {"tool": []}}, "tool", "the nearest known one is tools"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tool_choice": allowed("auto", TOOLS[0])}, "tool_choice", "listed in tools"),
        ({"tools": TOOLS, "tool_choice": allowed("any")}, "tool_choice", "needs a mode"),
        ({"tools": [{"type": "custom"}]}, "tools[0]", "function"),
        ({"functions": [{"name": "a"}]}, "functions", "send tools"),
        ({"logit_bias": {"512": 1}}, "logit_bias", "outside"),
    ],
)
def test_a_bad_call_raises_the_clients_own_error(chat, fields, param, words):
    with pytest.raises(openai.APIError) as raised:
        chat(**fields)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")
    assert words in raised.value.body["message"]


@pytest.mark.parametrize("repeats", [1000, 100_000], ids=["tokens", "characters"])
def test_a_long_chat_has_the_code_that_agents_look_for(chat, repeats):
    with pytest.raises(openai.APIError) as raised:
        chat([{"role": "user", "content": "secret " * repeats}])
    assert raised.value.code == "context_length_exceeded"
    assert "secret" not in raised.value.message
