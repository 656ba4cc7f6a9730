"""The reader, on what templates write, on known slips of models, and on arbitrary text."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prong.chat_formats import CallArguments, CallStart, Content
from tests.chat_formats.families import (
    FAMILIES,
    Reply,
    assistant,
    format_of,
    joined,
    read,
    record,
    tool,
    written,
)

SCHEMA = record(
    text={"type": "string"},
    count={"type": "integer"},
    flag={"type": ["boolean", "null"]},
    maybe={"type": ["string", "null"]},
    data={"type": "array"},
)
TOOLS = [tool("f", SCHEMA), tool("get-it", SCHEMA)]
SYNTAX = [*'{}[]",:\\<> \n', '"name"', '"f"', '"arguments"', '"parameters"', "f", "null", "call:"]
SYNTAX += ["<function=f>", "</function>", "<parameter=text>", "</parameter>", "<|im_start|>"]
SYNTAX += [" to=functions.f", "analysis", "final", "functools[", *"'()=", "f("]
HEADER = re.compile(r"(^ ?to=|<\|start\|>|<\|channel\|>).*?(<\|message\|>|$)", re.DOTALL)

every_family = pytest.mark.parametrize("family", FAMILIES)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def texts(pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=10).map("".join)


def calls_of(family):
    # Raw strings have no way to hold their own end.
    ends = {"xml": "</parameter>", "gemma": '<|"|>'}
    text = texts([each for each in (*SYNTAX, *FAMILIES[family][1]) if each != ends.get(family)])
    text = text.filter(
        lambda each: family != "xml" or not re.search("(?m)^<(function|parameter)=", each)
    )
    leaves = (
        text | st.integers(-(2**53), 2**53) | st.floats(-1e30, 1e30) | st.booleans() | st.none()
    )
    values = st.recursive(
        leaves,
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner),
        max_leaves=4,
    )
    fields = {
        "text": text,
        "count": st.integers(-9, 9),
        "flag": st.booleans() | st.none(),
        "maybe": st.sampled_from([None, "nullify", "7", ""]),
        "data": st.lists(values, max_size=2),
    }
    call = st.tuples(st.sampled_from(["f", "get-it"]), st.fixed_dictionaries({}, optional=fields))
    return st.lists(call, min_size=1, max_size=1 if format_of(family).calls.single else 3)


def cut(text, data):
    ends = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


@every_family
@quick
@given(data=st.data())
def test_what_a_template_writes_is_read_back(family, data):
    chat_format = format_of(family)
    calls = data.draw(st.just([]) | calls_of(family))
    reasoning = data.draw(st.sampled_from(["", "So:\n\n1 < 2"])) if chat_format.reasoning else ""
    content = data.draw(st.sampled_from(["", "Well,  [one]\n{moment}"]))
    if calls and chat_format.calls.single:
        content = ""
    text = written(family, assistant(content, reasoning, calls))
    reply = read(chat_format, cut(text, data), TOOLS)
    assert (reply.content, reply.reasoning, reply.parsed_calls()) == (content, reasoning, calls)
    assert len(set(reply.ids)) == len(calls)
    pattern = "[a-zA-Z0-9]{9}" if "stral" in family else r"call_\w+"
    assert all(re.fullmatch(pattern, each) for each in reply.ids)


@every_family
@quick
@given(data=st.data(), cut_off=st.booleans(), kind=st.sampled_from(["special", "plain"]))
def test_damaged_text_reads_the_same_however_cut_and_loses_nothing(family, data, cut_off, kind):
    # No markup is spelled with these letters, so each must come out.
    noise = st.lists(st.sampled_from([*SYNTAX, *FAMILIES[family][1], *"ЖЩЮ"]), max_size=8)
    calls = [("f", {"text": "Ж\nЩ", "count": 1, "data": [{"a": "Ю"}]})] * 2
    message = assistant("Щ", "Ю", calls[: 1 if format_of(family).calls.single else 2])
    text = data.draw(
        st.sampled_from(["", written(family, message), written(family, message | {"content": ""})])
    )
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(text)))
        end = start + data.draw(st.sampled_from([0, 0, 1, 5, 1000]))
        text = text[:start] + "".join(data.draw(noise)) + text[end:]
    tail = data.draw(st.sampled_from(["", "<think>"]))
    whole, by_character, by_chunk = (
        read(format_of(family, kind), chunks, TOOLS, tail, cut_off=cut_off)
        for chunks in ([text], text, cut(text, data))
    )
    assert whole == by_character == by_chunk
    shown = whole.content + whole.reasoning + "".join(map("".join, whole.calls))
    # Whatever one of gpt-oss's headers holds is markup.
    bodies = HEADER.sub("", text) if family == "harmony" else text
    least, found, most = (Counter(re.findall("[ЖЩЮ]", each)) for each in (bodies, shown, text))
    assert least <= found <= most


@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "harmony"])
@quick
@given(data=st.data(), tools=st.sampled_from([None, TOOLS]))
def test_text_with_no_call_or_reasoning_is_content_exactly(family, data, tools):
    pieces = [each for each in SYNTAX if each != "<|im_start|>"]
    text = data.draw(texts([*pieces, *FAMILIES[family][1]]))
    chat_format = format_of(family, "plain")
    reply = read(chat_format, cut(text, data), tools)
    reasons = chat_format.reasoning and text.lstrip().startswith(chat_format.reasoning.opener)
    assert reply == Reply(text) or reply.calls or reasons


@every_family
def test_arguments_stream_and_a_cut_leaves_them_unfinished(family):
    text = written(family, assistant(calls=[("f", {"text": "one two three"})]))
    reader = format_of(family).reader("", TOOLS, False)
    events = reader.feed(text[: text.index("two")])
    assert [type(each) for each in events] == [CallStart, CallArguments]
    assert re.fullmatch(r'\{"text": ?"one ', events[1].text)
    assert reader.close(cut_off=True) == []


A_CALL = '{"name": "f", "arguments": {"a": 1}}'
F = ["f", '{"a": 1}']


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [F]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [F]),
        ("hermes", '<tool_call>{"name": "other"}</tool_call>', "", [["other", "{}"]]),
        ("hermes", f"<tool_call>{A_CALL}<tool_call>{A_CALL}", "", [F, F]),
        ("hermes", f"<tool_call>{A_CALL[:-1]}\n</tool_call>", "", [F]),
        ("hermes", f"<tool_call>{A_CALL[:-2]}</tool_call>", "", [["f", '{"a": 1']]),
        ("hermes", f"One.\n<tool_call>{A_CALL}</tool_call>Two.", "One.\nTwo.", [F]),
        ("hermes", f"Use <tool_call> so: <tool_call>{A_CALL}", "Use <tool_call> so:", [F]),
        ("hermes", "A <think>tag</think><|im_start|>.", "A tag.", []),
        ("llama", f"<|python_tag|>{A_CALL}; {A_CALL}", "", [F, F]),
        ("llama", f'{{"type": "function", "function": {A_CALL}}}', "", [F]),
        ("llama", '{"name": "Ada", "parameters": {}}', '{"name": "Ada", "parameters": {}}', []),
        ("llama", '{"name": "f", "age": 3}', '{"name": "f", "age": 3}', []),
        ("llama", f"Like {A_CALL}", f"Like {A_CALL}", []),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}', "", [F]),
        ("ministral", f"[TOOL_CALLS][{A_CALL}]", "", [F]),
        (
            "xml",
            "<tool_call><function=f><parameter=count>x</parameter></function>",
            "",
            [["f", '{"count": "x"}']],
        ),
        (
            "xml",
            "<tool_call>\n<function=f>\n<parameter=text>\n a</parameter>b \n</parameter>",
            "",
            [["f", '{"text": " a</parameter>b "}']],
        ),
        (
            "xml",
            "<tool_call>\n<function=f>\n<parameter=text>\n7\n</function>\n</tool_call>",
            "",
            [["f", '{"text": "7"}']],
        ),
        ("gemma", '<|tool_call>call:f{"a": 1}<tool_call|>', "", [F]),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}',
            "Wait.",
            [F],
        ),
        ("harmony", "No header.", "No header.", []),
    ],
)
def test_other_spellings_and_slips(family, text, content, calls):
    assert read(format_of(family), text, TOOLS) == Reply(content, "", calls)


def test_reasoning_that_the_prompt_opened():
    hermes = format_of("hermes", "added")
    assert read(hermes, "Hm\n</think>\n\nYes\n", None, "<think>\n") == Reply("Yes\n", "Hm")
    assert read(hermes, "Hm </thi", None, "<think>\n", cut_off=True) == Reply("", "Hm </thi")
    assert read(hermes, "Yes", None, "<think>\n\n</think>\n\n") == Reply("Yes")


def test_without_tools_text_is_not_held_back():
    reader = format_of("hermes", "added").reader("", None, False)
    assert reader.feed("Hi ") == [Content("Hi ")]
    assert reader.feed("<tool_call>{\n") == [Content("<tool_call>{\n")]


@every_family
def test_nesting_and_length_have_no_limit(family):
    deep = "[" * 5000 + "]" * 5000
    text = written(family, assistant(calls=[("f", {"data": [7]})])).replace("[7]", deep)
    reader = format_of(family).reader("", TOOLS, False)
    [(_, arguments)] = joined(reader.feed(text) + reader.close(False)).calls
    assert deep in arguments


# Each family's syntax as a response template of transformers.
THOUGHT = {"open": "<think>", "close": "</think>", "content": "text"}
AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
ORACLES = {
    "hermes": (THOUGHT, {
        "open": "<tool_call>", "close": "</tool_call>", "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    }),
    "xml": (THOUGHT, {
        "open_pattern": r"<tool_call>\n<function=(?P<name>.+?)>", "close": "</tool_call>",
        "content": "xml-inline", "transform": AS_CALL,
        "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
    }),
    "gemma": (THOUGHT | {"open": "<|channel>thought", "close": "<channel|>"}, {
        "open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>",
        "content": "json", "transform": AS_CALL,
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    }),
}  # fmt: skip


@pytest.mark.parametrize("family", ORACLES)
def test_transformers_reads_the_same(family):
    from transformers.utils.chat_parsing import parse_response

    arguments = {"text": '1, "b"\n{c}', "count": 3, "flag": True, "data": [{"a": None}, "x", 1.5]}
    text = written(family, assistant("", "Hm.", [("f", arguments), ("f", {"text": "12"})]))
    thought, call = ORACLES[family]
    fields = {"thought": thought, "calls": call | {"repeats": True}}
    oracle = {"start_anchor": "assistant:", "fields": fields}
    expected = parse_response(text, oracle, prefix="", tools=TOOLS)
    reply = read(format_of(family), text, TOOLS)
    assert reply.reasoning == expected["thought"]
    assert [{"name": name, "arguments": json.loads(text)} for name, text in reply.calls] == [
        each["function"] for each in expected["calls"]
    ]
