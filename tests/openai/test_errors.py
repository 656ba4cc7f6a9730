"""An error's status follows from whose fault it is, and its message stays out of the log."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from prong import RequestError
from prong.engine.errors import BrokenLogitsError, EngineStoppedError
from prong.engine.text.side_process import ProcessDiedError
from prong.engine.text.tokenizer import _render_beside
from prong.openai.errors import error_reply
from tests.support.worker import ROOT


def status_and_code(error):
    status, body, _ = error_reply(error)
    return status, json.loads(body)["error"]["code"]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RequestError("model", "set truncate_prompt_tokens"), 400),
        (BrokenLogitsError(), 500),
        (KeyError("a"), 500),
        (EngineStoppedError("it died"), 503),
    ],
)
def test_the_type_alone_gives_the_status(error, status):
    assert status_and_code(error) == (status, None)


@pytest.mark.parametrize("prompt", ["a" * 10**6, [5] * 10**5], ids=["text", "ids"])
def test_a_prompt_that_is_too_long_has_its_code(native, prompt):
    with pytest.raises(RequestError) as caught:
        native.generate(prompt)
    assert status_and_code(caught.value) == (400, "context_length_exceeded")


def test_a_templates_process_that_keeps_dying_is_a_500():
    def die(*_, **__):
        raise ProcessDiedError

    with pytest.raises(RequestError, match="process ended") as caught:
        _render_beside(SimpleNamespace(call=die), None, [], {})
    assert status_and_code(caught.value) == (500, None)


def test_an_exception_that_a_library_logs_shows_its_type_and_place_alone():
    script = """
import asyncio, sys
from prong.config.logs import configure_logging

async def fail():
    raise KeyError(sys.argv[1]) from ValueError(sys.argv[1])

async def forget():
    asyncio.ensure_future(fail())
    await asyncio.sleep(0)

configure_logging()
asyncio.run(forget())
"""
    command = [sys.executable, "-c", script, "my secret"]
    log = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    assert "KeyError" in log and "in fail" in log
    assert "secret" not in log
