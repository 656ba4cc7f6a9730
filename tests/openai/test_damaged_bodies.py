"""A body with any one value replaced is answered or refused, and is never the worker's fault."""

import asyncio
import copy
import json

import pytest

from prong import RequestError
from prong.jobs.api_call import ApiCall
from prong.openai.api import Api, route_error
from prong.service.transport import Transport
from prong.serving import Serving
from tests.openai.said import CITY

JUNK = [None, True, 0, -1, 2**70, 0.5, "", "text", "\ud800", [], [[]], [{}], {}, {"type": []}]
TEXT = [{"type": "text", "text": "a"}]
BODIES = {
    "/v1/responses": {
        "instructions": "a",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": TEXT, "content": []},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "a"},
        ],
        "tools": [{"type": "function", "name": "f", "description": "a", "parameters": {}}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema", "schema": CITY}},
        "include": ["a"],
        "metadata": {"a": "b"},
        "chat_template_kwargs": {"a": 1},
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            {"role": "user", "content": "a"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}],
            },
        ],
        "tools": [{"name": "f", "description": "a", "input_schema": {}, "strict": False}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "display": "omitted"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
        "stop_sequences": ["a"],
        "chat_template_kwargs": {"a": 1},
    },
    "/tokenize": {"prompt": "a", "return_token_strs": True, "add_special_tokens": False},
    "/detokenize": {"tokens": [5]},
}


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("route", BODIES)
def test_no_value_is_an_internal_error(native, route):
    api, body = Api(native.engine, Serving(), Transport()), copy.deepcopy(BODIES[route])

    async def send():
        json.loads(await api.reply(ApiCall(route, body | {"max_tokens": 0})))

    async def damage():
        await send()
        for owner, key in [*places(body)]:
            kept = owner[key]
            for owner[key] in JUNK:
                try:
                    await send()
                except RequestError as error:
                    assert route_error(route, error).status == 400, (key, owner[key])
            owner[key] = kept

    asyncio.run(damage())
