"""The Hub's form and its tests, the settings class and the settings page stay in step."""

import json
import re

import pytest

from prong.config import sources, vllm_settings
from prong.config.settings import Settings
from prong.worker.run import _SDK_DEFAULTS
from tests.support.worker import ROOT, SETTING_NAMES, VLLM_NAMES

HUB, TESTS = (json.loads((ROOT / ".runpod" / f"{n}.json").read_bytes()) for n in ("hub", "tests"))
FORM = {entry["key"]: entry["input"] for entry in HUB["config"]["env"]}
PAGE = (ROOT / "docs" / "settings.md").read_text()
# A Hub endpoint is a queue worker on a GPU.
NOT_ON_THE_FORM = {"DEVICE", "DOWNLOAD_DIR", "HOST", "PORT", "PORT_HEALTH", "API_KEY"}
NOT_ON_THE_FORM |= {name for name in SETTING_NAMES if name.startswith("ALLOW")}


@pytest.fixture
def read(monkeypatch):
    def settings(**variables):
        for name in SETTING_NAMES | VLLM_NAMES:
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        read = Settings.read()
        return read.engine_config(on_platform=False), read.serving(), read.max_concurrency

    return settings


def test_the_form_has_every_setting_and_no_other():
    assert FORM.keys() == SETTING_NAMES - NOT_ON_THE_FORM
    assert not SETTING_NAMES & VLLM_NAMES


def test_the_forms_defaults_are_the_workers_and_the_pages(read):
    defaults = {key: field["default"] for key, field in FORM.items() if "default" in field}
    assert read(**defaults) == read()
    for key, value in defaults.items():
        shown = f"`{value}`" if isinstance(value, str) else json.dumps(value)
        assert value == "auto" or f"| `{key}` | {shown} |" in PAGE


def test_every_option_and_preset_is_accepted(read):
    for key, field in FORM.items():
        for option in field.get("options", ()):
            assert (read(**{key: option["value"]}) == read()) == (
                option["value"] == field["default"]
            )
    test_settings = {entry["key"]: entry["value"] for entry in TESTS["config"]["env"]}
    for settings in [test_settings, *(preset["defaults"] for preset in HUB["config"]["presets"])]:
        assert settings.keys() <= FORM.keys()
        assert read(**settings)[0].model == settings["MODEL_NAME"]
    assert TESTS["config"]["allowedCudaVersions"] == HUB["config"]["allowedCudaVersions"]


def test_the_page_lists_these_settings_and_no_others():
    first_cells = "".join(re.findall(r"^\|([^|]*)\|", PAGE, re.MULTILINE))
    expected = {*SETTING_NAMES, *vllm_settings.REFUSED, *vllm_settings.RENAMED, *_SDK_DEFAULTS}
    expected |= {sources.FILE, sources.EXTRA_ARGS}
    assert set(re.findall(r"`(\w+)`", first_cells)) == expected
