"""Chats, calls and reasoning in the templates that models really ship."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prong.chat_formats import syntax
from prong.engine.errors import RequestError
from tests.chat_formats.families import accepts, assistant, read, record, tool
from tests.chat_formats.real_templates import FOLDER, chat, load, prompt_of, unrepaired

# The families that Prong runs, itself or in transformers' code, and the syntax of their calls.
FAMILIES = {
    "gemma4": syntax.GEMMA,
    "gptoss": syntax.HARMONY,
    "llama3_[12]$": syntax.LLAMA,
    "mistral_(7b|nemo)": syntax.MISTRAL,
    "mistral_(large|medium)": syntax.MISTRAL_NAMED,
    "qwen3_([568]|coder)|nemotron": syntax.QWEN_XML,
    "qwen2_5(?!_vl)|qwen3|smollm3": syntax.HERMES,
    "phi4_mini": syntax.PHI,
    "cohere|deepseek_r1|deepseekv3|gemma|llama3|mistral|olmo3|phi|qwen2|smollm2|tinyllama": (
        syntax.PLAIN_JSON
    ),
}
SYNTAXES = {
    path.stem: found[0]
    for path in sorted(FOLDER.glob("*.jinja"))
    if (found := [each for names, each in FAMILIES.items() if re.match(names, path.stem)])
    and not path.stem.endswith("_training")
}
CALLING = [name for name, each in SYNTAXES.items() if each is not syntax.PLAIN_JSON]
every_template = pytest.mark.parametrize("name", SYNTAXES)
every_calling_template = pytest.mark.parametrize("name", CALLING)


def words(value):
    return sorted(re.findall(r"word\d+[a-z]", str(value)))


TOOLS = [tool("lookup", record(key={"type": "string"}), description="Looks up.")]
SHAPES = ["sdu", "du", "suasu", "uauds", "uu", "uaau", "sau", "s", "sua", "ut", "ueu", "ucu"]
SHAPES += ["suct", "suctu", "uCtt", "uCttCtt", "uCttau", "uCttauCtt"]


def assert_nothing_is_lost(name, shape):
    messages = chat(shape)
    tools = TOOLS if name in CALLING else None
    prompt = prompt_of(name, messages, tools)
    assert words(prompt) == words(messages), shape
    assert not tools or "Looks up." in prompt, shape


@every_template
def test_the_syntax_is_found(name):
    assert load(name)[1].calls == SYNTAXES[name]


@every_template
def test_every_text_reaches_the_prompt_once(name):
    for shape in SHAPES:
        assert_nothing_is_lost(name, shape)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(SYNTAXES)), st.text("sduaecCt", min_size=1, max_size=8))
def test_no_order_of_messages_loses_a_text(name, shape):
    assert_nothing_is_lost(name, shape)


@every_template
def test_an_ordinary_chat_is_left_as_it_is(name):
    tools = TOOLS if name in CALLING and SYNTAXES[name] is not syntax.PHI else None
    assert prompt_of(name, chat("uau"), tools) == unrepaired(name, chat("uau"), tools)


@pytest.mark.parametrize(
    "name", ["gptoss", "qwen3_vl", "smollm3", "deepseek_r1_distill", "qwen3_6", "mistral_nemo"]
)
@pytest.mark.parametrize("shape", ["sduau", "suasu"])
def test_instructions_that_would_be_lost_join_the_first(name, shape):
    messages = chat(shape)
    instructions = [each for each in messages if each["role"] in ("system", "developer")]
    first = {"role": "system", "content": "\n\n".join(each["content"] for each in instructions)}
    expected = unrepaired(name, [first, *(each for each in messages if each not in instructions)])
    assert prompt_of(name, messages) == expected
    # A native job's messages are not reshaped first.
    assert load(name)[0].render_chat(messages) == expected


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma4_v9"])
def test_a_system_message_stays_where_the_template_can_show_it(name):
    assert prompt_of(name, chat("suasu")) == unrepaired(name, chat("suasu"))


def test_a_user_may_speak_after_a_result_on_nemo():
    prompt = prompt_of("mistral_nemo", chat("uctu"), TOOLS)
    assert re.search(r"word0x.*\[TOOL_CALLS].*word1p.*\[TOOL_RESULTS].*word2x.*word3x", prompt)


def test_a_template_that_reads_only_parts():
    assert words(prompt_of("smolvlm", chat("suau"))) == words(chat("suau"))


def test_a_role_that_would_be_dropped_is_refused():
    with pytest.raises(RequestError, match=r"messages: .* role it does not know") as caught:
        prompt_of("qwen3", [*chat("u"), {"role": "secret", "content": "Hm."}])
    assert "secret" not in str(caught.value)


def test_documents_that_would_be_dropped_are_refused():
    with pytest.raises(RequestError, match=r"documents: .* put them in a message"):
        prompt_of("qwen3", chat("u"), documents=[{"text": "Fact."}])


@every_calling_template
@pytest.mark.parametrize("arguments", ['{"key": "cut', "null", "[1]", '{"key": "\\ud83d"}'])
def test_an_earlier_call_with_broken_arguments(name, arguments):
    def prompt_with(text):
        messages = chat("uct")
        messages[1]["tool_calls"][0]["function"]["arguments"] = text
        return prompt_of(name, messages, TOOLS)

    if arguments == "null" or SYNTAXES[name].body in ("xml", "gemma"):
        assert prompt_with(arguments) == prompt_with("{}")
    else:
        assert "word2x" in prompt_with(arguments)
        assert ("cut" in prompt_with(arguments)) >= ("cut" in arguments)


def test_a_native_chat_may_send_arguments_as_text():
    native = load("qwen3_6")[0].render_chat([*chat("u"), assistant("", "", [("f", {"a": 1})])])
    assert "<function=f>\n<parameter=a>\n1\n" in native


PLACE = record(city={"type": "string", "description": "word1a"})
AWKWARD_TOOLS = [
    {"type": "function", "function": {"name": "word2a"}},
    tool("word3a", None, description=None),
    tool("word4a", record(word5a={"type": "string"})),
    tool("word6a", record(at={"$ref": "#/$defs/place"}) | {"$defs": {"place": PLACE}}),
    tool("word7a", record(unit={"anyOf": [{"enum": ["word8a"]}, {"type": "null"}]})),
    tool("word9a", record(word10a={"type": "integer", "enum": [1, 2], "default": 1})),
    tool("word11a", record(word12a={"type": ["string", "null"]}, word13a={}, word14a=True)),
    tool("word15a", record(rows={"type": "array", "items": record(word16a={"type": "number"})})),
    tool("word17a", {"anyOf": [record(word18a={"type": "string"})]}, description="a\nword19a"),
]


@every_calling_template
def test_every_word_of_a_tool_reaches_the_prompt(name):
    assert set(words(prompt_of(name, chat("u"), AWKWARD_TOOLS))) == {
        *words(AWKWARD_TOOLS),
        "word0x",
    }


def test_a_missing_description_is_an_empty_one_on_gpt_oss():
    bare, empty = ([tool("f", PLACE, **more)] for more in ({}, {"description": ""}))
    assert prompt_of("gptoss", chat("u"), bare) == unrepaired("gptoss", chat("u"), empty)


ARGUMENTS = {
    "code": "5678",
    "count": 5,
    "flag": False,
    "note": 'Zürich, "a"\n\tb\\',
    "rows": [{"a": "1", "b": 1.5}],
    "tags": ["a", "it's"],
}
ROW = record(a={"type": "string"}, b={"type": "number"})
TYPED = record(
    code={"type": "string"},
    count={"type": "integer"},
    flag={"type": "boolean"},
    note={"type": "string"},
    rows={"type": "array", "items": ROW},
    tags={"type": "array", "items": {"type": "string"}},
)


# Phi-4-mini's and SmolLM3's templates write no calls: those in their prompts are Prong's own.
@every_calling_template
def test_a_templates_own_call_is_read_back_and_passes_the_grammar(name):
    tokenizer, chat_format = load(name)
    calls, tools = chat_format.calls, [tool("lookup", TYPED, description="")]
    result = {"role": "tool", "tool_call_id": "call_0", "content": "Done"}
    prompt = prompt_of(name, [*chat("u"), assistant(calls=[("lookup", ARGUMENTS)]), result], tools)
    opener = {syntax.LLAMA: '{"name"', syntax.HARMONY: " to="}.get(calls, calls.opener)
    start = prompt.rindex(opener, 0, prompt.index("5678"))
    closers = [each for each in (calls.closer, "<|call|>", "<|eot_id|>", "<|im_end|>") if each]
    end, closer = min(
        (prompt.find(each, start), each) for each in closers if each in prompt[start:]
    )
    text = prompt[start:end] + closer * (closer == calls.closer)
    reply = read(chat_format, text, tools)
    assert (reply.content, json.dumps(reply.parsed_calls())) == (
        "",
        json.dumps([("lookup", ARGUMENTS)]),
    )
    # Qwen3-Coder's first template prints lists as Python does, and the grammar asks for JSON.
    structure = chat_format.structure("", tools, "required", True, None)
    assert accepts(tokenizer, structure, text) != (name == "qwen3_coder_v2")
