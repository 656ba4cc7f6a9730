"""Each benchmark runs, on a tiny model. No time is judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import client, draft_model, grammar, speculation, versus_transformers
from benchmarks.workloads import WORKLOADS
from prong.service.startup import load_engine
from tests.support.models import write_tiny_model
from tests.support.worker import SETTING_NAMES, environment

STAND_IN = Path(__file__).parent / "stand_in"


def benchmark(*arguments, **settings):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", "tiny", *arguments],
        env=environment(CUDA_VISIBLE_DEVICES="", **settings),
        capture_output=True,
        text=True,
    )


def test_one_command_times_both_systems_and_writes_its_report(tmp_path):
    options = ["--scale=0.03", "--seed=3", f"--vllm={STAND_IN}", f"--out={tmp_path}"]
    options += ["--features=lora"]
    done = benchmark(*options, KV_CACHE_TOKENS=4096, HF_TOKEN="hf_secret")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    ours, theirs = results["prong"], results["vllm"]
    assert ours["settings"] == {"speculation": False, "kv_cache_tokens": 4096}
    for name in (*WORKLOADS, "chat+lora"):
        assert ours[name]["tokens"] == theirs[name]["tokens"] > 0
        assert len(ours[name]["runs"]) == 2
    assert set(ours["chat"]["first_token_ms"]) == set(theirs["chat"]["inter_token_ms"])

    stem = f"{tmp_path}/tiny-seed3-scale0.03"
    assert Path(f"{stem}.json").read_text() == done.stdout
    assert Path(f"{stem}.png").read_bytes().startswith(b"\x89PNG")
    page = Path(f"{stem}.md").read_text()
    assert "vllm stand-in" in page
    for name in ("cold_start", *WORKLOADS, "single+speculation", "chat+speculation", "chat+lora"):
        [row] = [line for line in page.splitlines() if line.startswith(f"| `{name}` |")]
        assert " - " not in row


@pytest.mark.parametrize(
    "option", ["--scale=0", "--repeats=0", "--vllm=nowhere", "--only=chatt", "--acceptance=0.7"]
)
def test_a_bad_option_is_refused_by_name(option):
    done = benchmark(option)
    assert done.returncode == 2
    assert option.partition("=")[0] in done.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def cases(model, monkeypatch, capsys):
    for name in SETTING_NAMES:
        monkeypatch.delenv(name, raising=False)
    for name, value in {"MODEL_NAME": model, "DEVICE": "cpu", "KV_CACHE_TOKENS": 4096}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(sys, "argv", ["benchmark", "--repeats=1", "--tokens=12"])
    # Without the tuning of the whole interpreter, which other tests share.
    monkeypatch.setattr(client, "start_engine", load_engine)

    def run(module):
        module.main()
        return json.loads(capsys.readouterr().out)["cases"]

    return run


def test_transformers_is_timed_on_the_same_answer(cases):
    greedy, beam = cases(versus_transformers).values()
    assert (beam["prompt_tokens"], beam["width"]) == (384, 8)
    assert greedy["same_tokens"] and beam["same_tokens"]


def test_speculation_is_timed_on_the_same_answers(cases):
    results = cases(speculation)
    kinds = ["editing", "extraction", "open_ended"]
    assert list(results) == kinds + [f"untuned_{kind}" for kind in kinds]
    for case in results.values():
        assert case["same_tokens"]
        assert 0 <= case["accepted_tokens"] <= case["drafted_tokens"]


def test_a_draft_model_is_timed_on_the_same_answers(cases, model, monkeypatch):
    monkeypatch.setitem(draft_model._SETTINGS, "model", str(model))
    for name in ("fixed", "adaptive"):
        monkeypatch.setitem(draft_model._RIVALS[name]["speculative_config"], "model", str(model))
    results = cases(draft_model)
    assert all(case["same_tokens"] for case in results.values())
    assert results["fixed at 0.7"]["steps"] < results["off at 0.7"]["steps"] / 2


def test_a_grammar_is_timed_on_answers_of_one_length(cases):
    results = cases(grammar)
    assert results["own_job"]["same_length"] and results["neighbours"]["same_length"]
