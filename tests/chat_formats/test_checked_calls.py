"""In every family's syntax, the check sees the JSON that the caller will get."""

import json

import jsonschema
import pytest

from prong.engine.constraints.answer_check import Answer, AnswerCheck
from prong.engine.constraints.checkers import Checkers
from prong.engine.constraints.limits import MAX_OPTIONAL_PROPERTIES
from prong.engine.errors import RequestError
from prong.engine.request import Structure
from tests.chat_formats.families import (
    FAMILIES,
    assistant,
    format_of,
    read,
    record,
    tokenizer_of,
    tool,
    written,
)
from tests.chat_formats.test_structure import accepts, every_family, walks

PAIR = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "uniqueItems": True}
SCHEMAS = {
    "pair": record(pair=PAIR),
    "code": record(code={"type": "string", "pattern": "^(?!a)[ab]$", "format": "cuid"}),
    "some": record([], a={"type": "boolean"}, b={"type": "null"}) | {"minProperties": 2},
    "never": record([], a={"not": {}}),
    "maybe": record(a={"anyOf": [{"not": {}}, {"type": "boolean"}]}),
    "empty": record([], a={"type": "integer", "minimum": 3, "maximum": 2}),
}
TOOLS = [tool(name, schema, strict=name == "pair") for name, schema in SCHEMAS.items()]
ANSWER = record(pair=PAIR)


@pytest.fixture(scope="module")
def checkers():
    made = Checkers()
    yield made
    made.close()


@every_family
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_reply_passes_only_if_all_its_json_is_valid(checkers, family, choice):
    chat_format, response = format_of(family), Structure("json", json.dumps(ANSWER))
    structure = chat_format.structure("", TOOLS, choice, True, response)
    check, verdicts = AnswerCheck(structure, checkers, {}), set()
    for text in walks(tokenizer_of(family), structure, FAMILIES[family][1], 20):
        reply = read(chat_format, [text], TOOLS, forced=choice == "required")
        values = [(SCHEMAS[name], arguments) for name, arguments in reply.parsed_calls()]
        values = values or [(ANSWER, json.loads(reply.content))]
        is_valid = all(jsonschema.Draft202012Validator(s).is_valid(v) for s, v in values)
        verdicts.add(is_valid)
        if is_valid:
            check.verify(Answer(text, "stop", True))
        else:
            with pytest.raises(RequestError, match="breaks the schema's"):
                check.verify(Answer(text, "stop", True))
    assert verdicts == {True, False}


@pytest.mark.parametrize("family", ["hermes", "xml", "gemma"])
def test_a_tool_with_many_optional_parameters(family):
    names = [f"p{at:04}" for at in range(MAX_OPTIONAL_PROPERTIES)]
    tools = [tool("f", record([], **{name: {"type": "integer"} for name in names}))]
    structure = format_of(family).structure("", tools, "required", True, None)
    text = written(family, assistant(calls=[("f", {names[1]: 1, names[-1]: 2})]))
    assert accepts(tokenizer_of(family), structure, text.lstrip("\n"))
