"""Calls that a model plainly meant and misspelled, and calls that cannot be read."""

import json
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat_formats.families import (
    FAMILIES,
    Reply,
    accepts,
    assistant,
    format_of,
    read,
    record,
    tokenizer_of,
    tool,
    written,
)
from tests.engine.constraints.schemas import any_schema, random_value

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SCHEMA = record(
    [],
    cmd=STRING,
    a=INTEGER,
    b=INTEGER,
    on={"type": "boolean"},
    refs={"type": "array", "items": STRING},
    row=record([], n=INTEGER, id=STRING),
)
TOOLS = [tool("f", SCHEMA), tool("g", SCHEMA)]
quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def reply_to(family, text, tools=TOOLS, tail="", **options):
    whole = read(format_of(family), [text], tools, tail, **options)
    assert read(format_of(family), text, tools, tail, **options) == whole
    return whole


def assert_means(reply, *arguments, name="f"):
    # As text, since True == 1.
    assert json.dumps(reply.parsed_calls()) == json.dumps([(name, each) for each in arguments])


def xml(body, end="</function>\n</tool_call>"):
    return f"<tool_call>\n<function=f>\n{body}{end}"


def parameters(**values):
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())


def gemma(text):
    return f"<|tool_call>{text}<tool_call|>"


def hermes(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


LS, AB = parameters(cmd="ls"), {"a": 1, "b": 2}
INLINE = "<function=g><parameter=a>1</parameter></function>"
TO_F = "<|channel|>commentary to=functions.f"


@pytest.mark.parametrize(
    ("family", "text", "meant"),
    [
        ("xml", xml(LS, "</tool_call>"), {"cmd": "ls"}),
        ("xml", xml("<parameter=cmd>\nls\n", "</tool_call>"), {"cmd": "ls"}),
        ("xml", xml("<parameter=cmd>\nls\n", "</function>"), {"cmd": "ls"}),
        ("xml", xml("<parameter=cmd>\nls\n" + parameters(a=1)), {"cmd": "ls", "a": 1}),
        ("xml", xml("<parameter=a>\n1\n<parameter=b>\n2\n"), AB),
        ("xml", xml("<parameter=cmd>\n" + parameters(a=1)), {"cmd": "", "a": 1}),
        ("xml", xml("<parameter=a>1<parameter=b>2</parameter>"), AB),
        ("xml", xml(parameters(refs="['a', 'b']")), {"refs": ["a", "b"]}),
        ("xml", xml(parameters(refs="('a',)", on="True")), {"refs": ["a"], "on": True}),
        ("xml", xml(parameters(row="{'n': '1', 'id': 2}")), {"row": {"n": 1, "id": "2"}}),
        ("xml", xml(parameters(a='"1"', b="None")), {"a": 1, "b": None}),
        (
            "xml",
            xml(parameters(cmd="</function>\n</tool_call>")),
            {"cmd": "</function>\n</tool_call>"},
        ),
        ("xml", xml(parameters(cmd="['a']")), {"cmd": "['a']"}),
        ("xml", xml('<parameter="cmd">\nls</parameter>' + parameters(a=1)), {"cmd": "ls", "a": 1}),
        ("xml", xml(parameters(cmd=parameters(y=1, z=2))), {"cmd": parameters(y=1, z=2)}),
        ("xml", xml(parameters(cmd=f"s = '{INLINE}'")), {"cmd": f"s = '{INLINE}'"}),
        ("xml", xml(parameters(cmd=xml(parameters(a=1)))), {"cmd": xml(parameters(a=1))}),
        ("xml", xml(LS).removeprefix("<tool_call>\n"), {"cmd": "ls"}),
        ("xml", f"<function=f>\n{LS}</function>", {"cmd": "ls"}),
        ("xml", hermes('{"a": 1}'), {"a": 1}),
        ("hermes", hermes('{"a": 1}}'), {"a": 1}),
        ("hermes", '<tool_call>{{"name": "f", "arguments": {"a": 1}}}</tool_call>', {"a": 1}),
        ("hermes", xml(LS), {"cmd": "ls"}),
        ("hermes", '{"name": "f", "arguments": {"a": 1}}', {"a": 1}),
        ("hermes", "<tool_call>{'name': 'f', 'arguments': {'on': True}}</tool_call>", {"on": True}),
        ("hermes", hermes('{"refs": ["a",], "cmd": "x\ny",}'), {"refs": ["a"], "cmd": "x\ny"}),
        ("hermes", hermes('{"a": "1", "on": "true", "cmd": 5}'), {"a": 1, "on": True, "cmd": "5"}),
        ("hermes", hermes('{"refs": "[\\"a\\"]", "a": "x"}'), {"refs": ["a"], "a": "x"}),
        ("hermes", hermes('{"cmd": null, "z": "1"}'), {"cmd": None, "z": "1"}),
        ("hermes", '<tool_call>{"arguments": {"a": "1"}, "name": "f"}</tool_call>', {"a": 1}),
        ("gemma", gemma("call:f{refs:['a1']}"), {"refs": ["a1"]}),
        ("gemma", gemma("call:f{a=2}"), {"a": 2}),
        ("gemma", gemma('call:f(a=1, cmd=<|"|>(x)<|"|>)'), {"a": 1, "cmd": "(x)"}),
        ("gemma", gemma("call:f({a:1,b:2})"), AB),
        (
            "gemma",
            gemma("call:f {cmd:5678,refs:[a b,12:30]}"),
            {"cmd": "5678", "refs": ["a b", "12:30"]},
        ),
        ("gemma", gemma("call:f"), {}),
        ("gemma", gemma("f{a:1}"), {"a": 1}),
        ("llama", "[f(a=1, b=2)]", AB),
        ("llama", "<|python_tag|>f(a=1, b=2)", AB),
        ("llama", r"""[f(cmd='it\'s "\x41"', on=False)]""", {"cmd": 'it\'s "A"', "on": False}),
        ("llama", "[f()]", {}),
        ("llama", '{"name": "f", "parameters": {"a": "1", "b": "2"}}', AB),
        ("llama", '<function=f>{"a": 1}</function>', {"a": 1}),
        ("mistral", '[{"name": "f", "arguments": {"a": 1}}]', {"a": 1}),
        ("harmony", TO_F + '?? <|constrain|>json\n<|message|>{"a": 1}', {"a": 1}),
        ("harmony", TO_F + '<|channel|>analysis code<|message|>{"a": 1}', {"a": 1}),
        ("harmony", TO_F + '. json{"a": 1}', {"a": 1}),
        ("harmony", '<|channel|>commentary to=f<|message|>{"a": 1}', {"a": 1}),
    ],
)
def test_a_slip_is_read_as_the_call_that_was_meant(family, text, meant):
    reply = reply_to(family, text)
    assert_means(reply, meant)
    assert (reply.content, reply.reasoning) == ("", "")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama", "[f(a=1), f(b=2)]"),
        ("xml", xml(parameters(a=1), "") + xml(parameters(b=2))),
        ("xml", xml("<parameter=a>\n1\n", "</tool_call>\n") + xml(parameters(b=2))),
        ("xml", xml(parameters(a=1), "</function>\n<function=f>\n") + parameters(b=2)),
    ],
)
def test_two_calls_with_slips(family, text):
    reply = reply_to(family, text)
    assert_means(reply, {"a": 1}, {"b": 2})
    assert reply.content == ""


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("xml", xml("cmd=ls\n")),
        ("xml", xml('<parameter name="cmd">ls</parameter>\n')),
        ("xml", xml(LS + "a=1\n")),
        ("xml", xml("<parameter=cmd>\nls\n" + parameters(unlisted=1))),
        ("hermes", hermes("{a: 1, // one\n b: 2}")),
        ("xml", xml(LS + "junk\n" + parameters(a=1), "").removesuffix("</parameter>\n")),
        ("xml", xml("<parameter=cmd>\nrm -r /tmp/", "")),
        ("xml", xml(parameters(cmd="x\n<parameter=a>\n2", a=1))),
        ("hermes", hermes('{"a": 1}, "b": 2}')),
        ("hermes", hermes('{"cmd": "echo "}" done"}')),
        ("hermes", hermes('{"a": 1 + 1}')),
        ("hermes", hermes('{"a": 1 "b": 2}')),
        ("hermes", hermes(r'{"cmd": "C:\new\dir"}')),
        ("hermes", '<tool_call>{"name": "f"}, "arguments": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "parameters": {}, "arguments": {"a": 1}}</tool_call>'),
        ("gemma", gemma("call:f{a:1 b:2}")),
        ("gemma", gemma("call:f{a:1},b:2}")),
        ("gemma", gemma("call:f{cmd:'it's'}")),
        ("gemma", gemma("call:f{cmd:a, b}")),
        ("llama", "[f(1, 2)]"),
        ("llama", "[f(a=b)]"),
        ("llama", "[f(cmd=('a' 'b'))]"),
        ("llama", "[f(cmd=g(a=1))]"),
    ],
)
def test_what_cannot_be_read_is_no_valid_call(family, text):
    [(_, arguments)] = reply_to(family, text).calls
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("xml", "Write <function=f> first."),
        ("xml", "<function=other>\n</function>"),
        ("llama", "f(a=1) gives 1."),
        ("llama", "[other(a=1)]"),
        ("llama", "[f(x) for x in xs]"),
        ("hermes", "[f() is the one to use]"),
        ("hermes", '{"name": "f"}'),
    ],
)
def test_talk_of_a_call_is_content(family, text):
    assert reply_to(family, text) == Reply(text)


PAIR = record(a=INTEGER, b=STRING)


@pytest.mark.parametrize("family", ["xml", "gemma", "hermes"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/pair", "$defs": {"pair": PAIR}},
        {"allOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": STRING}}]},
        {"anyOf": [record(c=STRING), PAIR]},
        {"oneOf": [record(a={"const": 4}, b=INTEGER), record(a={"const": 5}, b=STRING)]},
        record(x=INTEGER, y=STRING, a={"$ref": "#/properties/x"}, b={"$ref": "#/properties/y"}),
        record(a=INTEGER, b={"allOf": [{"$ref": "#/$defs/a~1b/anyOf/0"}, {"title": "B"}]})
        | {"$defs": {"a/b": {"anyOf": [STRING]}}},
        {"properties": {"b": {"type": "str"}}, "additionalProperties": INTEGER},
        record(a={"$ref": "#/properties/a"}, b={"type": "string", "pattern": "^[0-9]+$"}),
    ],
)
def test_values_have_the_schemas_types(family, schema):
    text = written(family, assistant(calls=[("f", {"a": 5, "b": "5678"})]))
    assert_means(reply_to(family, text, [tool("f", schema)]), {"a": 5, "b": "5678"})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"anyOf": [{"type": "array", "items": INTEGER}, {"type": "array"}]}, ["5"]),
        ({"prefixItems": [INTEGER], "items": STRING}, [5, "5"]),
        ({"patternProperties": {"^s": STRING}}, {"n": 5}),
        ({"type": ["integer", "string"]}, "5"),
        ({"anyOf": [record(id=INTEGER), {"additionalProperties": STRING}]}, {"id": "5"}),
        ({"anyOf": [record(id=STRING), {"additionalProperties": INTEGER}]}, {"id": 5}),
        ({"anyOf": [record(id=INTEGER), {"properties": {"k": STRING}}]}, {"id": "5"}),
        ({"anyOf": [record(id=INTEGER), record(id=True)]}, {"id": "5"}),
        ({"anyOf": [record(row=record(id=INTEGER)), {}]}, {"row": {"id": "5"}}),
        ({"if": {"required": ["k"]}, "then": {"properties": {"id": INTEGER}}}, {"id": "5"}),
        ({"anyOf": [{"items": INTEGER}, {"type": "array", "maxItems": 3}]}, ["5"]),
    ],
)
def test_a_value_that_its_schema_allows_is_not_changed(schema, value):
    text = hermes(json.dumps({"v": value}))
    assert_means(reply_to("hermes", text, [tool("f", record(v=schema))]), {"v": value})


@pytest.mark.parametrize(
    "other", [{"type": "null"}, record(k=STRING), record(id=INTEGER, k=STRING)]
)
def test_a_type_on_which_the_alternatives_agree_is_given(other):
    tools = [tool("f", record(v={"anyOf": [record(id=INTEGER), other]}))]
    assert_means(reply_to("hermes", hermes('{"v": {"id": "5"}}'), tools), {"v": {"id": 5}})


def test_no_valid_value_is_changed_under_any_schema():
    rng, valid = random.Random(0), 0
    for _ in range(400):
        schema = record(v=any_schema(rng)) | {"$defs": {"inner": any_schema(rng, 1)}}
        oracle = jsonschema.Draft202012Validator(schema)
        for meant in filter(oracle.is_valid, ({"v": random_value(rng)} for _ in range(20))):
            text = hermes(json.dumps(meant))
            assert_means(read(format_of("hermes"), [text], [tool("f", schema)]), meant)
            valid += 1
    assert valid > 1000


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_with_a_long_integer_can_be_sent_back(family):
    meant = {"a": 10**25 + 1}
    assert_means(reply_to(family, written(family, assistant(calls=[("f", meant)]))), meant)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "meant",
    [{"price (USD)": "low", "row": {"men's": 2, "ids[]": 3}}, {"cmd": "Write\n<function=g>"}],
)
def test_a_sound_call_is_not_taken_for_a_slip(family, meant):
    assert_means(reply_to(family, written(family, assistant(calls=[("f", meant)]))), meant)


VALUES = st.recursive(
    st.text(st.characters(max_codepoint=0x2FF), max_size=5)
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.booleans()
    | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a'\"", max_size=2), inner),
    max_leaves=5,
)


@quick
@given(VALUES)
def test_pythons_literals_are_read_as_python_reads_them(value):
    tools = [tool("f", record(v={"type": "array"}))]
    for family, text in [
        ("llama", f"[f(v={[value]!r})]"),
        ("hermes", hermes(repr({"v": [value]}))),
        ("xml", xml(parameters(v=repr([value])))),
    ]:
        assert_means(reply_to(family, text, tools), {"v": [value]})


@quick
@given(st.data())
def test_xml_with_any_end_tags_missing(data):
    meant = {"cmd": "a\nb", "a": 1, "refs": ["x"]}
    lines = written("xml", assistant(calls=[("f", meant)])).strip().split("\n")
    tags = [at for at, line in enumerate(lines) if line.startswith(("</", "<tool_call>"))]
    missing = data.draw(st.sets(st.sampled_from(tags)))
    reply = reply_to("xml", "\n".join(line for at, line in enumerate(lines) if at not in missing))
    # With no end at all, nothing shows that the last value is whole.
    if missing >= set(tags[-3:]):
        assert not reply.calls[0][1].endswith("}")
    else:
        assert_means(reply, meant)
        assert reply.content == ""


@pytest.mark.parametrize(
    ("family", "call"), [("xml", xml(LS)), ("hermes", hermes('{"cmd": "ls"}'))]
)
def test_a_call_in_reasoning_counts_unless_an_answer_follows(family, call):
    thought = "I write <tool_call> now."
    tools_as_text = format_of(family, "plain")
    for end in ("", "\n</think>\n"):
        reply = reply_to(family, f"{thought}\n{call}{end}", tail="<think>\n")
        assert_means(reply, {"cmd": "ls"})
        assert (reply.content, reply.reasoning) == ("", thought)
    draft = read(tools_as_text, f"<think>{call}</think>No need.", TOOLS)
    assert draft == Reply("No need.", call)
    assert read(tools_as_text, f"<think>{call}", TOOLS, cut_off=True) == Reply("", call)


@pytest.mark.parametrize(
    ("text", "content", "reasoning"),
    [
        ("<|channel|>final?? ok<|message|>Hi", "Hi", ""),
        ("<|channel|>comment, ary\n<|message|>Hi", "Hi", ""),
        ("<|channel|>commentary to=assistant<|channel|>final<|message|>Hi", "Hi", ""),
        ("<|channel|>analysis to=browser.search<|message|>{}", "", "{}"),
        (
            "<|channel|>analysis Hm.<|end|><|start|>assistant<|channel|>final Hi {x}",
            "Hi {x}",
            "Hm.",
        ),
    ],
)
def test_a_junk_header_is_no_content(text, content, reasoning):
    assert reply_to("harmony", text) == Reply(content, reasoning)


def test_a_cut_header_is_no_content():
    assert reply_to("harmony", "<|channel|>anal", cut_off=True) == Reply()


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("xml", f"<function=f>\n{parameters(a='x')}</function>"),
        ("xml", xml(parameters(cmd="x\n<parameter=a>\nx"))),
        ("xml", f"<think>{xml(parameters(a='x'))}</think>"),
        ("llama", "[f(a='x')]"),
        ("llama", "{'name': 'f', 'parameters': {'a': 'x'}}"),
        ("llama", '<function=f>{"a": "x"}</function>'),
        ("hermes", '{"name": "f", "arguments": {"a": "x"}}'),
    ],
)
def test_no_slip_gets_past_a_strict_tool(family, text):
    strict = [tool("f", SCHEMA, strict=True)]
    assert reply_to(family, text).calls
    structure = format_of(family).structure("", strict, "auto", True, None)
    is_allowed = accepts(tokenizer_of(family), structure, text)
    assert not (is_allowed and reply_to(family, text, strict).calls)
