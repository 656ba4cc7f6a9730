"""A tool loop on a small model that was trained to call tools."""

import asyncio
import json

import pytest

from prong import LLM
from prong.engine.errors import StartupError
from prong.jobs.api_call import ApiCall
from prong.openai.api import CHAT, Api
from prong.service.transport import Transport
from prong.serving import Serving
from tests.chat_formats.families import record, tool

MODEL = "ibm-granite/granite-4.0-350m"
TOOLS = [tool("add", record(a={"type": "integer"}, b={"type": "integer"}))]


@pytest.fixture(scope="module")
def chat():
    try:
        llm = LLM(MODEL, device="cpu", max_model_len=512, kv_cache_tokens=1024)
    except StartupError as error:
        if "download" not in str(error):
            raise
        pytest.skip(f"{MODEL} cannot be downloaded")
    api = Api(llm.engine, Serving(), Transport())

    def create(messages, **fields):
        body = {"messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 32} | fields
        [choice] = json.loads(asyncio.run(api.reply(ApiCall(CHAT, body))))["choices"]
        return choice

    with llm:
        yield create


def test_a_tool_loop(chat):
    messages = [{"role": "user", "content": "Add 1742 and 9."}]
    # A call has newlines, which are no content.
    called = chat(messages, stop="\n")
    [call] = called["message"]["tool_calls"]
    assert (called["finish_reason"], call["function"]["name"]) == ("tool_calls", "add")
    assert json.loads(call["function"]["arguments"]) == {"a": 1742, "b": 9}

    # The result is wrong, so only the prompt can be its source.
    messages += [called["message"], {"role": "tool", "tool_call_id": call["id"], "content": "5183"}]
    assert "5183" in chat(messages)["message"]["content"]
