"""The manual's examples run, and its tables keep up with the code."""

import asyncio
import dataclasses
import json
import re

import pytest

from prong import LLM
from prong.anthropic.message_fields import MessageFields
from prong.config.settings import LOCAL_MODEL
from prong.engine.config import EngineConfig
from prong.handler import make_handler
from prong.jobs.sampling_fields import SamplingFields
from prong.openai.chat_fields import ChatFields
from prong.openai.completions import CompletionFields
from prong.openai.response_fields import ResponseFields
from prong.openai.tokens import DetokenizeFields, TokenizeFields
from tests.support.worker import ROOT, SETTING_NAMES


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_example_jobs_give_the_answers_shown():
    documents = [json.loads(b) for name in ("jobs.md", "settings.md") for b in blocks(name, "json")]
    [listed] = re.findall(r"`LOGITS_PROCESSORS=(\S+)`", page("settings.md"))
    options = {"device": "cpu", "kv_cache_tokens": 1024, "logits_processors": [listed]}

    async def run(handler, job):
        chunks = [chunk async for chunk in handler(job)]
        return chunks[-1] if "error" in chunks[-1] else {"output": chunks}

    with LLM(LOCAL_MODEL, **options) as llm:
        for job, shown in zip(documents, [*documents[1:], {"input": None}], strict=True):
            if "input" in job:
                result = asyncio.run(run(make_handler(llm.engine), job))
                assert "output" in result if "input" in shown else result == shown, (job, result)


def test_the_python_page_runs(capsys):
    exec("\n".join(blocks("python.md", "python")), {})
    assert "top_p: should be less than or equal to 1" in capsys.readouterr().out


def test_every_field_and_setting_is_documented():
    assert SamplingFields.field_names() <= set(re.findall(r"`(\w+)`", page("jobs.md")))
    documented = set(re.findall(r"`(\w+)`", page("settings.md")))
    assert documented >= SETTING_NAMES


def test_every_openai_field_is_documented():
    documented = set(re.findall(r"`(\w+)`", page("openai.md")))
    for body in (ChatFields, CompletionFields, ResponseFields, TokenizeFields, DetokenizeFields):
        assert body.field_names() <= documented
    documented |= set(re.findall(r"`(\w+)`", page("anthropic.md")))
    assert MessageFields.field_names() <= documented


@pytest.mark.parametrize(
    "field", [f for f in dataclasses.fields(EngineConfig) if isinstance(f.default, int | float)]
)
def test_the_settings_page_has_the_engines_defaults(field):
    assert f"| `{field.name.upper()}` | {json.dumps(field.default)} |" in page("settings.md")
