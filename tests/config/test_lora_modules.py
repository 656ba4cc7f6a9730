"""LORA_MODULES, in each form and from each source."""

import json

import pytest

from prong.engine.errors import StartupError
from tests.config.test_sources import read  # noqa: F401

BOTH = {"sql": "Org/SQL", "Mine": "/a folder/x"}
LISTED = [{"name": name, "path": path, "base_model_name": "m"} for name, path in BOTH.items()]


@pytest.mark.parametrize(
    "given",
    [
        {"LORA_MODULES": json.dumps(LISTED)},
        {"LORA_MODULES": json.dumps(BOTH)},
        {"LORA_MODULES": "sql=Org/SQL, Mine=/a folder/x\n"},
        {
            "LORA_MODULES": "sql=Org/SQL Mine=/a folder/x",
            "ENABLE_LORA": "true",
            "MAX_LORA_RANK": "8",
        },
        {"VLLM_EXTRA_ARGS": "--enable-lora --lora-modules sql=Org/SQL 'Mine=/a folder/x'"},
        {"VLLM_EXTRA_ARGS": f"--lora-modules '{json.dumps(LISTED[0])}' '{json.dumps(LISTED[1])}'"},
        {"file": f"lora-modules: {json.dumps(LISTED)}"},
    ],
)
def test_every_form_means_the_same(read, given):  # noqa: F811
    assert read(**given).engine_config(on_platform=False).lora_modules == BOTH


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("Org/SQL", "should list adapters as name=path"),
        ("a=", "should list"),
        ('[{"name": 1, "path": "x"}]', "should list"),
        ("[3]", "should list"),
        ("[{'name': 'a'}]", ".* is not valid JSON"),
        ("a=x,A=y", "has two adapters named A"),
    ],
)
def test_a_wrong_value_is_named(read, value, problem):  # noqa: F811
    with pytest.raises(StartupError, match=f"^LORA_MODULES: {problem}"):
        read(LORA_MODULES=value)
