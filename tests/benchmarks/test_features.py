"""The features' files, jobs and reports, on the tiny shape. No time is judged."""

import base64
import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from benchmarks import children, client, synthetic_heads
from benchmarks.features import FEATURES, time_prong
from benchmarks.features.feature import TIMERS
from benchmarks.features.report import feature_tables
from benchmarks.protocol import MARK, Plan
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_model
from benchmarks.synthetic_vision import random_vision_model
from prong.service.startup import load_engine
from tests.support.worker import SETTING_NAMES

STAND_IN = Path(__file__).parent / "stand_in"
HYBRID = replace(SHAPES["tiny"], family="qwen3_5_text", layers=4, recurrent_heads=(1, 1))
SCALE = 0.05


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    write_model(SHAPES["tiny"], folder)
    for kind in FEATURES.values():
        kind(folder).write_whole()
    return folder


@pytest.fixture
def time_on_prong(monkeypatch, capsys):
    """Gives the figures by workload, and the last counts of each engine that was started."""
    for name in SETTING_NAMES:
        monkeypatch.delenv(name, raising=False)
    for name, value in {"MODEL_NAME": "unused", "DEVICE": "cpu", "KV_CACHE_TOKENS": "4096"}.items():
        monkeypatch.setenv(name, value)
    # Without the tuning of the whole interpreter, which other tests share.
    monkeypatch.setattr(client, "start_engine", load_engine)
    counts, close = [], client.Client.__exit__

    def count_and_close(self, *_):
        counts.append(self.engine.stats())
        close(self)

    monkeypatch.setattr(client.Client, "__exit__", count_and_close)

    def run(feature, names=None):
        time_prong.main(plan_of(feature, names or feature.workloads("prong")))
        lines = capsys.readouterr().out.splitlines()
        reports = (json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK))
        return {name: figures for each in reports for name, figures in each.items()}, counts

    return run


def plan_of(feature, names):
    return feature.plan(Plan(str(feature.model), [], 0, SCALE, 1), names)


def jobs_of(feature, workload, attempt="a", scale=1):
    return (
        FEATURES[feature](Path("tiny")).vllm().workloads[workload].varied(0, scale).inputs(attempt)
    )


def urls(job):
    return [part["image_url"]["url"] for part in job["messages"][0]["content"][:-1]]


@pytest.mark.parametrize("name", FEATURES)
def test_both_systems_write_the_same_tokens(model, time_on_prong, name):
    feature = FEATURES[name](model)
    names = feature.workloads("vllm")
    ours, _ = time_on_prong(feature, names)
    theirs = children.measure(TIMERS["vllm"], plan_of(feature, names), STAND_IN)
    assert "error" not in theirs
    assert list(ours) == names
    for workload in names:
        assert ours[workload]["tokens"] == theirs[workload]["tokens"] > 0
    # The stand-in's head is right once a job.
    assert theirs[names[0]]["accepted_tokens"] == (name == "drafts")


@pytest.mark.parametrize("head", ["eagle3", "mtp"])
def test_every_step_of_a_fixed_head_drafts_and_nothing_else_guesses(
    model, time_on_prong, monkeypatch, head
):
    if head == "mtp":
        monkeypatch.setitem(SHAPES, "hybrid", HYBRID)
        write_model(HYBRID, model := model.with_name("hybrid"))
        FEATURES["drafts"](model).write_whole()
    figures, (fixed, adaptive, plain) = time_on_prong(FEATURES["drafts"](model))
    assert {each["accepted_tokens"] for each in figures.values()} == {0}
    # But for the first step, and the last three, which have less room.
    assert fixed.drafted_tokens >= 3 * (fixed.steps - 4) > 20
    assert fixed.drafted_tokens > adaptive.drafted_tokens > plain.drafted_tokens == 0


def test_the_8b_shapes_head_and_vision_model_have_the_real_ones_sizes(tmp_path, monkeypatch):
    def sizes_alone(sizes, norms):
        sized.update(sizes)
        return {}

    sized = {}
    monkeypatch.setattr(synthetic_heads, "_random", sizes_alone)
    synthetic_heads.write_eagle(SHAPES["qwen3-8b"], tmp_path, tmp_path)
    assert round(sum(torch.Size(size).numel() for size in sized.values()) / 1e6) == 400
    maps = load_file(tmp_path / "model.safetensors")
    assert maps["t2d"].nonzero().flatten().equal(maps["d2t"] + torch.arange(32000))
    with torch.device("meta"):
        assert round(random_vision_model(SHAPES["qwen3-8b"]).num_parameters() / 1e9, 2) == 8.77


def test_chats_are_spread_over_the_adapters_and_none():
    names = [job.get("model") for job in jobs_of("lora", "chat+lora")]
    assert len(set(names)) == 5
    assert {names.count(name) for name in names} == {19, 20}
    assert all("model" in job for job in jobs_of("lora", "single+lora"))


def test_photos_are_fresh_or_repeated_and_need_no_resizing():
    first, second = (jobs_of("images", "photos", attempt, 0.1) for attempt in "ab")
    assert [len(urls(job)) for job in first] == [1, 2, 1, 2, 1]
    assert len({url for job in first + second for url in urls(job)}) == 14
    repeated = jobs_of("images", "same_photo")
    [url] = {url for job in repeated for url in urls(job)}
    assert len({job["messages"][0]["content"][-1]["text"] for job in repeated}) == len(repeated)
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (1280, 960)


def test_a_step_is_measured_and_a_speed_is_derived_from_it():
    def run(seconds, decode_seconds, accepted_tokens=0):
        return {"tokens": 202, "jobs": 2, **locals()}

    results = {
        "shape": "qwen3-8b",
        "acceptance": 2.5,
        "machine": {"device": "a card"},
        "prong": {
            "single+no_head": run(1.1, 1.0),
            "single+fixed_head": run(1.3, 1.2),
            "single+adaptive_head": run(1.122, 1.022),
        },
        "vllm": {"single": run(1.5, 1.4), "single+fixed_head": run(1.6, 1.5, accepted_tokens=50)},
    }
    page = "\n".join(feature_tables(results))
    for row in (
        "| A step with no head, in ms | 5.00 | 7.00 |",
        "| A step that drafts 3, in ms | 6.00 | 10.0 |",
        "(aim: under 3%) | +2.0% | - |",
        "**Derived, not measured:** at 2.5 tokens a step",
        # 80 steps after the prompts' 0.1 s.
        "| Tokens a second | 348 | 224 |",
        "measured 135 with no head (aim: 2x) | 2.59x | 1.67x |",
    ):
        assert row in page
    assert "lora" not in page
    del results["vllm"]
    assert "(aim: 2x) | - | - |" in "\n".join(feature_tables(results))
