"""Every spelling of a structured output, reduced to the engine's one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, PlainValidator

from prong.engine.constraints.limits import MAX_GRAMMAR_CHARS
from prong.engine.errors import RequestError
from prong.engine.request import STRUCTURE_FIELD, Structure
from prong.jobs import limits
from prong.jobs.field_types import Many, Text, json_text
from prong.jobs.validation import Fields

_ANY_OBJECT = '{"type":"object"}'


def _schema_text(schema: Any) -> str:
    too_long = f"should have at most {MAX_GRAMMAR_CHARS:,} characters"
    if isinstance(schema, str):
        # Indentation aside, it is too long, and reading it would hold up other jobs.
        if len(schema) > 4 * MAX_GRAMMAR_CHARS:
            raise ValueError(too_long)
        try:
            schema = orjson.loads(schema)
        except orjson.JSONDecodeError as error:
            raise ValueError(f"is not valid JSON at character {error.pos}") from None
    if not isinstance(schema, dict):
        raise ValueError("should be a JSON schema: an object, or its JSON text")
    text = json_text(schema).decode()
    if len(text) > MAX_GRAMMAR_CHARS:
        raise ValueError(too_long)
    return text


_Schema = Annotated[str, PlainValidator(_schema_text)]
_Source = Annotated[str, Field(min_length=1, max_length=MAX_GRAMMAR_CHARS)]
_Option = Annotated[str, Field(max_length=limits.MAX_OPTION_CHARS)]
_Options = Annotated[Many[_Option], Field(min_length=1, max_length=limits.MAX_OPTIONS)]


def _structures(
    schema: str | None, regex: str | None, grammar: str | None, options: list[str] | None
) -> Iterator[Structure]:
    if schema is not None:
        yield Structure("json", schema)
    if regex is not None:
        yield Structure("regex", regex)
    if grammar is not None:
        yield Structure("grammar", grammar)
    if options is not None:
        yield Structure("choice", tuple(options))


class _StructuredOutputs(Fields):
    # Aliased, since pydantic's models have attributes named `json` and `schema`.
    json_schema: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: _Source | None = None
    grammar: _Source | None = None
    choice: _Options | None = None

    def structures(self) -> Iterator[Structure]:
        yield from _structures(self.json_schema, self.regex, self.grammar, self.choice)
        if self.json_object:
            yield Structure("json", _ANY_OBJECT)


class _NamedSchema(Fields):
    text: _Schema = Field(alias="schema")
    name: Text | None = None
    description: Text | None = None
    # The schema is always enforced.
    strict: bool = True


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def structures(self) -> Iterator[Structure]:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError(
                "response_format", 'json_schema and "type": "json_schema" need each other'
            )
        if self.json_schema:
            yield Structure("json", self.json_schema.text, "response_format")
        elif self.type == "json_object":
            yield Structure("json", _ANY_OBJECT, "response_format")


class StructureFields(Fields):
    """The fields that ask for a structured output. Those that are given must agree."""

    structured_outputs: _StructuredOutputs | None = None
    response_format: _ResponseFormat | None = None
    guided_json: _Schema | None = None
    guided_regex: _Source | None = None
    guided_grammar: _Source | None = None
    guided_choice: _Options | None = None

    def structure(self) -> Structure | None:
        guided = (self.guided_json, self.guided_regex, self.guided_grammar, self.guided_choice)
        asked = [replace(each, sent_as=f"guided_{each.kind}") for each in _structures(*guided)]
        for spelling in (self.structured_outputs, self.response_format):
            if spelling:
                asked += spelling.structures()
        if any(other != asked[0] for other in asked[1:]):
            raise RequestError(
                STRUCTURE_FIELD,
                "the job asks for several different structures; give only one, "
                "counting response_format and the guided_ fields",
            )
        return asked[0] if asked else None
