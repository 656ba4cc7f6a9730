"""Grammars, through the real compiler: what they let a model write, and what they stop."""

import json
import random
import re

import jsonschema
import pytest

from prong.chat_formats import detect_format
from prong.engine.errors import RequestError
from prong.engine.request import Structure
from tests.chat_formats.families import (
    FAMILIES,
    MARKER_KINDS,
    UNKNOWN_SYNTAX,
    accepts,
    allowed_ids,
    assistant,
    compiler_of,
    format_of,
    make_tokenizer,
    read,
    record,
    tokenizer_of,
    tool,
    written,
)

STRING = {"type": "string"}
NODE = record(["label"], label={"enum": ["a", "b"]}, next={"$ref": "#/$defs/node"})
SCHEMAS = {
    "get": record(["city"], city=STRING, days={"type": "integer", "minimum": 1, "maximum": 9}),
    "get_more": record(
        code={"type": "string", "pattern": "^[0-9]{3}$"},
        note={"type": ["string", "null"], "minLength": 1, "maxLength": 5},
        on={"type": "boolean"},
        unit={"anyOf": [{"enum": ["1", "true", "a b"]}, {"type": "null"}]},
    ),
    "nest": record(
        items={"type": "array", "items": record([], a=STRING, b={"type": "number"}), "maxItems": 2},
        mixed={"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 500}]},
        tree={"$ref": "#/$defs/node"},
    )
    | {"$defs": {"node": NODE}},
    "either": {"anyOf": [record(a={"const": 1}), record(b=STRING)]},
    "itself": record([], again={"$ref": "#"}),
    "long": record(text={"type": "string", "maxLength": 100_000}),
    "nothing": record(),
}
TOOLS = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
ANSWER = record(name={"enum": ["Ada", "Bo"]}, age={"type": "integer"})
RESPONSE = Structure("json", json.dumps(ANSWER))
GOOD_CALL = ("get", {"city": 'Saint "Malo"\n<b>', "days": 3})

every_vocabulary = pytest.mark.parametrize(
    ("family", "kind"), [(family, kind) for family in FAMILIES for kind in MARKER_KINDS]
)
every_family = pytest.mark.parametrize("family", FAMILIES)


def walks(tokenizer, structure, markers, count):
    """Random replies. Now and then the walker tries to write a marker, as a model would."""
    rng = random.Random(0)
    phrases = [*markers, '"', "}", "]", ",", "\n</parameter>", "functools[", '{"name": "get", ']
    # Special tokens both as themselves, and spelled out.
    wishes = 3 * [tokenizer.encode(each, framed=False) for each in phrases]
    wishes += tokenizer.encode_verbatim(phrases, "test")
    for _ in range(count):
        constraint, ids, wish = compiler_of(tokenizer).compile(structure), [], []
        while len(allowed := allowed_ids(constraint).tolist()):
            if constraint.is_complete() and not wish and rng.random() < 0.1:
                break
            if not wish and rng.random() < 0.7:
                wish = list(rng.choice(wishes))
            if not wish or wish[0] not in allowed:
                wish = [rng.choice(allowed)]
            ids.append(wish.pop(0))
            constraint.advance(ids[-1])
            assert len(ids) < 20_000
        assert constraint.is_complete(), f"a dead end after {tokenizer.decode(ids)!r}"
        yield tokenizer.decode(ids)


def replies(family, kind, choice, parallel=True, response=None, tail="", tools=TOOLS, count=12):
    chat_format = format_of(family, kind)
    structure = chat_format.structure(tail, tools, choice, parallel, response)
    for text in walks(tokenizer_of(family, kind), structure, FAMILIES[family][1], count):
        reply = read(chat_format, [text], tools, tail, forced=choice != "auto")
        for name, arguments in reply.parsed_calls():
            assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(arguments), text
        yield reply


@every_vocabulary
def test_required_gives_only_valid_calls(family, kind):
    for reply in replies(family, kind, "required"):
        assert reply.calls
        assert reply.content == ""


@every_vocabulary
def test_under_auto_any_call_is_valid(family, kind):
    found = list(replies(family, kind, "auto", count=20))
    assert any(reply.content for reply in found)
    assert any(reply.calls for reply in found)


@every_vocabulary
def test_a_response_format_beside_tools_gives_one_or_the_other(family, kind):
    for reply in replies(family, kind, "auto", response=RESPONSE):
        assert bool(reply.calls) != bool(reply.content)
        if reply.content:
            jsonschema.validate(json.loads(reply.content), ANSWER)


@every_family
def test_one_call_only(family):
    for reply in replies(family, "special", tool("nest"), count=6):
        assert [name for name, _ in reply.calls] == ["nest"]
    for reply in replies(family, "special", "required", parallel=False, count=6):
        assert len(reply.calls) == 1


@every_vocabulary
def test_the_familys_own_spelling_is_allowed_and_a_bad_call_is_not(family, kind):
    tokenizer, chat_format = tokenizer_of(family, kind), format_of(family, kind)
    thought = "Let me see." if chat_format.reasoning else ""
    calls = [GOOD_CALL] * (1 if chat_format.calls.single else 2)
    good = written(family, assistant(reasoning=thought, calls=calls)).lstrip("\n")
    bad = written(family, assistant(calls=[("get", {"city": "Oslo", "days": 10})])).lstrip("\n")
    unlisted = written(family, assistant(calls=[("put", {})])).lstrip("\n")
    prose = written(family, assistant("a < b, and {x} [y]", thought))
    answer = written(family, assistant('{"name": "Ada", "age": 3}', thought))
    for choice, response in [("required", None), ("auto", None), ("auto", RESPONSE)]:
        structure = chat_format.structure("", TOOLS, choice, True, response)
        is_free = choice == "auto" and response is None
        assert accepts(tokenizer, structure, good)
        assert not accepts(tokenizer, structure, bad)
        assert accepts(tokenizer, structure, unlisted) == (is_free and family == "llama")
        assert accepts(tokenizer, structure, prose) == is_free
        assert accepts(tokenizer, structure, answer) == (choice == "auto")


@pytest.mark.parametrize("family", ["hermes", "gemma", "harmony"])
@pytest.mark.parametrize(
    "response",
    [
        Structure("regex", "(yes|no)/[0-9]"),
        Structure("choice", ("yes/1", "no/2")),
        Structure("grammar", 'start: WORD "/3"\nWORD: "yes" | "no"'),
        Structure("grammar", 'root ::= ("yes" | "no") "/4"'),
    ],
)
def test_every_kind_of_structure_follows_reasoning(family, response):
    found = list(replies(family, "special", None, response=response, tools=None))
    assert all(re.fullmatch("(yes|no)/[0-9]", reply.content) for reply in found)
    assert any(reply.reasoning for reply in found)


@pytest.mark.parametrize("kind", MARKER_KINDS)
def test_a_block_that_the_prompt_opened_must_be_closed(kind):
    chat_format, tokenizer = format_of("xml", kind), tokenizer_of("xml", kind)
    structure = chat_format.structure("assistant:<think>\n", None, None, True, RESPONSE)
    answer = '{"name": "Bo", "age": 1}'
    assert accepts(tokenizer, structure, f"Hm.\n</think>\n\n{answer}")
    assert not accepts(tokenizer, structure, answer)
    assert all(reply.calls for reply in replies("xml", kind, "required", tail="<think>\n", count=4))


def test_qwen_may_write_python_booleans_and_a_last_newline():
    structure = format_of("xml").structure(
        "", [tool("f", record(on={"type": "boolean"}))], "required", True, None
    )
    text = written("xml", assistant(calls=[("f", {"on": False})])).lstrip()
    assert "False" in text
    assert accepts(tokenizer_of("xml"), structure, text + "\n")


def test_no_grammar_is_made_where_none_is_needed():
    hermes, loose = format_of("hermes"), [tool("get", SCHEMAS["get"])]
    assert hermes.structure("", loose, "auto", True, None) is None
    assert hermes.structure("", TOOLS, "none", True, None) is None
    assert hermes.structure("<think>\n\n</think>\n\n", None, None, True, RESPONSE) is RESPONSE
    assert format_of("llama").structure("", TOOLS, "none", True, RESPONSE) is RESPONSE


def test_an_unknown_syntax_is_forced_to_plain_json():
    tokenizer = make_tokenizer(UNKNOWN_SYNTAX)
    chat_format = detect_format(tokenizer, None, None)
    for text in walks(tokenizer, chat_format.structure("", TOOLS, "required", True, None), (), 8):
        [(name, arguments)] = read(chat_format, [text], TOOLS, forced=True).parsed_calls()
        jsonschema.validate(arguments, SCHEMAS[name])
    with pytest.raises(RequestError, match="tool_choice: this model's call syntax is not known"):
        chat_format.structure("", TOOLS, "auto", True, None)


@pytest.mark.parametrize(
    ("tools", "choice", "message"),
    [
        (TOOLS, tool("absent"), "tool_choice: should be"),
        (TOOLS, "any", "tool_choice: should be"),
        (None, "required", "tool_choice: requires a call"),
        ([tool("a b")], "auto", r"tools\[0\]: needs a function"),
        ([{"type": "web_search"}], "auto", r"tools\[0\]: needs a function"),
        ([tool("a"), tool("a")], "auto", r"tools\[1\]: has the name"),
        ([tool("a", "text")], "auto", r"tools\[0\]: parameters"),
        ([tool("a", record(a={"const": "x" * 2_000_000}))], "required", "tools: .* smaller"),
    ],
)
def test_bad_tools_are_refused(tools, choice, message):
    with pytest.raises(RequestError, match=message):
        format_of("hermes").structure("", tools, choice, True, None)


@pytest.mark.parametrize("family", ["hermes", "xml", "gemma"])
@pytest.mark.parametrize(
    "schema",
    [
        {"not": {}},
        {"$ref": "#/$defs/absent"},
        {"type": "string", "minLength": "3"},
        {"type": [{}]},
        {"anyOf": 3},
        7,
    ],
)
def test_a_schema_that_is_invalid_or_that_nothing_fits_is_refused(family, schema):
    with pytest.raises(RequestError):
        tools = [tool("f", record(a=schema))]
        structure = format_of(family).structure("", tools, "required", True, None)
        compiler_of(tokenizer_of(family)).compile(structure)


def test_a_grammar_can_name_a_special_token_but_not_an_eos():
    tokenizer = tokenizer_of("hermes")
    [marker], [eos] = tokenizer.encode("<think>", framed=False), tokenizer.eos_ids
    structure = Structure("grammar", f"start: <[{marker}]> | <[{eos}]>")
    assert allowed_ids(compiler_of(tokenizer).compile(structure)).tolist() == [marker]
