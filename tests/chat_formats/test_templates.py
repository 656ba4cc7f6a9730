"""What is learned from a chat template, and what is handed to it."""

import copy
import json
import re

import pytest

from prong.chat_formats import detect_format, syntax
from prong.engine.errors import RequestError, StartupError
from tests.chat_formats.families import (
    FAMILIES,
    UNKNOWN_SYNTAX,
    assistant,
    format_of,
    make_tokenizer,
    read,
    tokenizer_of,
    tool,
)
from tests.support.tokenizers import CHATML_TEMPLATE

TOOLS = [tool("lookup")]
ROUND = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    assistant(reasoning="Hm.", calls=[("lookup", {"key": "first"}), ("other", {"key": "second"})]),
    {"role": "tool", "tool_call_id": "call_1", "content": "two"},
    {"role": "tool", "tool_call_id": "call_0", "content": "one"},
]


@pytest.mark.parametrize(
    ("family", "calls", "reasoning"),
    [
        ("hermes", syntax.HERMES, syntax.THINK),
        ("xml", syntax.QWEN_XML, syntax.THINK),
        ("llama", syntax.LLAMA, None),
        ("mistral", syntax.MISTRAL, None),
        ("ministral", syntax.MISTRAL_NAMED, syntax.MISTRAL_THINK),
        ("phi", syntax.PHI, None),
        ("functools", syntax.PHI_FUNCTOOLS, None),
        ("gemma", syntax.GEMMA, syntax.GEMMA_THOUGHT),
        ("harmony", syntax.HARMONY, syntax.ANALYSIS),
    ],
)
def test_the_template_names_the_format(family, calls, reasoning):
    assert (format_of(family).calls, format_of(family).reasoning) == (calls, reasoning)


def test_settings_overrule_the_template():
    chosen = detect_format(make_tokenizer(UNKNOWN_SYNTAX), "hermes", "deepseek_r1")
    assert (chosen.calls, chosen.reasoning) == (syntax.HERMES, syntax.THINK)
    assert detect_format(tokenizer_of("ministral"), "mistral", None).calls == syntax.MISTRAL_NAMED
    with pytest.raises(StartupError, match=r"TOOL_CALL_PARSER=pythonic .* hermes"):
        detect_format(tokenizer_of("hermes"), "pythonic", None)
    with pytest.raises(StartupError, match=r"REASONING_PARSER=granite .* qwen3"):
        detect_format(tokenizer_of("hermes"), None, "granite")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("parser", [None, "hermes"])
def test_tools_that_the_model_would_never_see_are_refused(choice, parser):
    chat_format = detect_format(make_tokenizer(CHATML_TEMPLATE), parser, None)
    with pytest.raises(RequestError, match="tools: this model's chat template cannot show tools"):
        chat_format.structure("", TOOLS, choice, True, None)


def test_special_tokens_are_kept_only_where_markers_are_special():
    assert not format_of("hermes", "added").needs_special_tokens(TOOLS)
    assert format_of("mistral").needs_special_tokens(TOOLS)
    assert not format_of("mistral").needs_special_tokens(None)
    assert all(format_of(each).needs_special_tokens(None) for each in ("gemma", "harmony"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_round_of_calls_reaches_the_prompt_whole(family):
    messages = copy.deepcopy(ROUND)
    shaped = format_of(family).template_messages(messages, TOOLS)
    prompt = tokenizer_of(family).render_chat(shaped, tools=TOOLS)
    assert messages == ROUND
    assert all(word in prompt for word in ("system:Be brief.", "first", "second", "one", "two"))
    assert prompt.count("lookup") == 2
    assert prompt.count("Hm.") == bool(format_of(family).reasoning)
    assert "None" not in prompt


def test_calls_become_content_for_a_template_that_would_drop_them():
    tokenizer = make_tokenizer(CHATML_TEMPLATE)
    chat_format = detect_format(tokenizer, "hermes", None)
    prompt = tokenizer.render_chat(chat_format.template_messages(ROUND))
    calls = read(chat_format, [prompt], TOOLS).parsed_calls()
    assert calls == [("lookup", {"key": "first"}), ("other", {"key": "second"})]


def test_foreign_ids_are_shortened_and_still_match():
    *_, called, second, first = format_of("mistral").template_messages(ROUND)
    ids = [call["id"] for call in called["tool_calls"]]
    assert ids == [first["tool_call_id"], second["tool_call_id"]]
    assert len(set(ids)) == 2
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", each) for each in ids)


def test_parallel_calls_are_paired_with_their_results_for_a_template_that_takes_one():
    shaped = format_of("llama").template_messages(ROUND)[2:]
    order = [each["content"] or each["tool_calls"][0]["function"]["name"] for each in shaped]
    assert order == ["lookup", "one", "other", "two"]


def test_results_join_their_call_for_a_gemma_template_with_no_tool_role():
    template = FAMILIES["gemma"][0] + "{{ messages[-1].tool_responses | tojson }}"
    tokenizer = make_tokenizer(template)
    prompt = tokenizer.render_chat(detect_format(tokenizer, None, None).template_messages(ROUND))
    assert json.loads(prompt.rpartition("assistant:")[2]) == [
        {"name": "other", "response": "two"},
        {"name": "lookup", "response": "one"},
    ]


@pytest.mark.parametrize(
    ("sent", "shown"), [("", {}), (None, {}), ("null", {}), ('{"a": ', '{"a": ')]
)
def test_empty_and_broken_arguments(sent, shown):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": sent}}]}
    [shaped] = format_of("hermes").template_messages([message])
    assert shaped["tool_calls"][0]["function"]["arguments"] == shown


@pytest.mark.parametrize("calls", ["f", [None], [{"function": {}}], {"function": {"name": "f"}}, 0])
def test_malformed_past_calls_are_refused(calls):
    with pytest.raises(RequestError, match="messages: tool_calls"):
        format_of("hermes").template_messages([{"role": "assistant", "tool_calls": calls}])
