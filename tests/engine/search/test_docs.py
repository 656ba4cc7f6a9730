"""Each example job gives the answer shown after it."""

import json
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from prong import LLM, RequestError
from tests.support.models import SMOL

DOCS = Path(__file__).parents[3] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def llm():
    module = sys.modules["house_rules"] = ModuleType("house_rules")
    exec(*blocks("processors.md", "python"), vars(module))
    listed = ["house_rules:Avoid"]
    with LLM(SMOL, device="cpu", kv_cache_tokens=1024, logits_processors=listed) as llm:
        yield llm
    del sys.modules["house_rules"]


@pytest.mark.parametrize("page", ["beams.md", "structured.md", "processors.md"])
def test_examples(llm, page):
    documents = list(map(json.loads, blocks(page, "json")))
    assert documents
    for job, shown in zip(documents[::2], documents[1::2], strict=True):
        try:
            choices = llm.generate(**job["input"])
        except RequestError as error:
            assert shown == {"error": str(error)}
            continue
        for choice, expected in zip(choices, shown, strict=True):
            assert {key: choice[key] for key in expected} == pytest.approx(expected, abs=0.006)
