"""A whole call and its report, with children that play a card. Every time here is made up."""

import json
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.card import call, job, stages
from benchmarks.card.options import STAGES
from benchmarks.card.privacy import redactor
from benchmarks.card.profile import shares
from benchmarks.card.stage import Launch
from benchmarks.card.tile_choice import Trial
from benchmarks.features import FEATURES
from benchmarks.offline import ROOT
from benchmarks.protocol import VIRTUAL_GPU
from benchmarks.workloads import WORKLOADS
from prong.kernels import cards, tiles
from prong.kernels.cards import Card, Tuning
from prong.kernels.tiles import Problem, Tile
from tests.benchmarks.staged import CARD, options

PROBLEM, DEFAULT, FAST, WRONG = (
    Problem(Card(90, 132), "plain", False, 16, 4096, 232448),
    *(Tile(16, columns, 64) for columns in (16, 32, 64)),
)
TUNING = Tuning(2, 8, True, True, 4)
TUNED = {
    "card": PROBLEM.card.name,
    "tuning": TUNING._asdict(),
    "shares": {"dependent_launch": [[1, 1.0], [2, 0.9]]},
}


def timed(seconds, names=("cold_start", *WORKLOADS)):
    counts = {"tokens": 7, "jobs": 2, "accepted_tokens": 0}
    return {name: {"seconds": seconds, "decode_seconds": seconds / 2, **counts} for name in names}


def says(figures):
    lines = "\n".join(f"FIGURES {json.dumps({name: each})}" for name, each in figures.items())
    return lambda *_: Launch([sys.executable, "-S", "-c", f"print({lines!r})"])


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the exit status and the report."""
    monkeypatch.setattr(tiles, "TABLE", tmp_path / "shipped.json")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(call.resource, "setrlimit", lambda *_: None)
    monkeypatch.setattr(cards, "TUNINGS", tmp_path / "tuned.json")
    for table, reader in (
        (tiles.TABLE, tiles.measured_tiles),
        (cards.TUNINGS, cards.measured_tunings),
    ):
        table.write_text("{}\n")
        reader.cache_clear()
    real = stages.Stages.all

    def play(device="A Card", shape="qwen3-8b", mismatches=(), **changes):
        trial = Trial(PROBLEM, DEFAULT, {DEFAULT: 20.0, FAST: 15.0}, [*mismatches]).as_figures()
        machine = {"device": device, "bytes_per_second": 3e12, "flops": 8e14}
        one_test = {"units": {"names": ["t"]}, "t": {}}
        scripts = {
            "prepare": {unit: {} for unit in ("model", "bytecode", "kernels", "vllm")},
            "job": {"job": {}},
            "floor": {"cold_start": {"seconds": 3.0}, "machine": machine},
            "times": timed(12.5),
            "profile": {name: {"kernels": {"_linear": 40.0}, "idle": 2.0} for name in WORKLOADS},
            "tuning": {"tuning": TUNED},
            "sweep": {"units": {"names": ["m"]}, "m": trial},
            "vllm": timed(25.0) | {"versions": {"vllm": "0.26.0"}},
        }
        for name, kind in FEATURES.items():
            scripts[name] = timed(12.5, kind(Path(shape)).workloads("prong"))
            scripts[f"vllm-{name}"] = timed(50.0, kind(Path(shape)).workloads("vllm"))
        monkeypatch.setattr(
            stages.Stages,
            "all",
            lambda self: [
                replace(stage, launch=says(scripts.get(stage.name, one_test)), absent="")
                for stage in real(self)
            ],
        )
        card = {"card": CARD | {"device": device}} if device else {}
        monkeypatch.setattr(call, "FACTS", replace(stages.FACTS, launch=says(card)))
        chosen = options(tmp_path / "work", shape, out=tmp_path / "out", **changes)
        chosen.model.mkdir(parents=True, exist_ok=True)
        (chosen.model / "tokenizer.json").touch()
        return call.run_call(chosen, time.monotonic()), (tmp_path / "out/report.md").read_text()

    yield play
    cards.measured_tunings.cache_clear()
    tiles.measured_tiles.cache_clear()


def test_a_cards_report_has_everything_and_its_sweep_writes_the_table(run, tmp_path):
    status, page = run()
    assert status == 0
    for part in (
        "A Card, sm_90, 80 GiB",
        "**Driver:** 580.1",
        "torch 2.11.0, vllm 0.26.0",
        "**Commit:** abc1234",
        "| `cold_start` | 12.5 | 25.0 | 3.00 | 2.00x | 4.17x |",
        "| `chat+lora` | 12.5 | 50.0 | 4.00x |",
        "| `photos` | 12.5 | 50.0 | 4.00x |",
        "| A step with no head, in ms | 1250 | 2500 |",
        "| A step that drafts 3, in ms | 1250 | 5000 |",
        "at 2.5 tokens a step",
        "| `_linear` | 40.0 |",
        "| All | 42.0 |",
        "| `dependent_launch` | 1: 1.000, 2: 0.900 | 2 |",
        "| 16x16x64 w4 s3 | 20.0 | 16x32x64 w4 s3 | 15.0 | 16x32x64 w4 s3 | 15.0 |",
    ):
        assert part in page
    assert tiles.read_table(tiles.TABLE.read_text()) == {PROBLEM: FAST}
    assert (tmp_path / "out/tiles.json").read_text() == tiles.TABLE.read_text()
    cards.measured_tunings.cache_clear()
    assert cards.measured_tunings() == {PROBLEM.card: TUNING}
    files = {"report.md", "state.json", "tiles.json", "tunings.json", "log.txt"}
    assert set(os.listdir(tmp_path / "out")) == files


def test_the_options_name_every_stage_in_order(tmp_path):
    _, *named = stages.Stages(options(tmp_path), CARD).all()
    assert tuple(stage.name for stage in named) == STAGES


def test_the_virtual_gpu_gives_no_time_and_no_table(run, tmp_path):
    status, page = run(VIRTUAL_GPU)
    assert status == 0
    assert "has no clock" in page
    assert not [each for each in ("12.5", "40.0", "15.0", "Seconds", "TB/s") if each in page]
    assert tiles.TABLE.read_text() == (tmp_path / "out/tiles.json").read_text() == "{}\n"
    assert cards.TUNINGS.read_text() == "{}\n"


def test_a_rehearsal_on_a_card_writes_no_table(run):
    run(shape="tiny")
    assert tiles.TABLE.read_text() == "{}\n"


def test_other_bits_are_named_at_the_top(run):
    _, page = run(mismatches=[WRONG])
    assert "SOME TILES GAVE OTHER BITS" in page.split("## Stages")[0]


def test_another_card_keeps_the_tests_and_loses_the_times(run):
    run()
    _, page = run("Another Card", stages=["vllm"], pytest_arguments=["-k", "other"])
    assert "| tests | passed |" in page
    assert "| times | not run |" in page
    assert "| `single` | - | 25.0 |" in page


def test_with_no_card_there_is_still_a_report(run):
    status, page = run(None)
    assert status == 1
    assert "FAILED: facts." in page


def test_a_kernel_that_starts_early_counts_from_the_end_of_the_one_before():
    def event(name, start, end, kind="kernel"):
        return {"cat": kind, "name": name, "ts": start, "dur": end - start, "args": {"grid": [4]}}

    figures = shares(
        [
            event("_attend", 1000, 5000),
            event("_linear", 0, 3000),
            event("cudaGraphLaunch", 0, 9000, "cuda_runtime"),
            event("Memcpy HtoD", 1500, 2000, "gpu_memcpy"),
            event("void at::native::fill<float>(int)", 7000, 8000),
            {"ph": "M", "name": "process_name"},
        ]
    )
    assert figures["kernels"] == {"_linear": 3, "_attend": 2, "copies": 0, "torch": 1}
    assert figures["idle"] == 2
    assert figures["grids"]["_linear [4]"] == {"ms": 3, "launches": 1}


@pytest.mark.parametrize(("logprob", "count"), [(None, 8), (-9999, 8), (-1.5, 7)])
def test_the_job_fails_on_an_answer_that_no_sound_model_gives(logprob, count):
    assert job.verdict([{"logprobs": [{"logprob": -1.5}] * 8}] * 3) == {"tokens": 24}
    assert "problem" in job.verdict([{"logprobs": [{"logprob": logprob}] * count}] * 3)


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("Bearer s3cr3t!", "Bearer <RUNPOD_AI_API_KEY>"),
        ("odd=a1b2c3d4e5f6g7h8i9j0", "odd=<ODD_NAME>"),
        ("hf_" + "x" * 34, "<token>"),
        ("see https://ada:pw@example.org/v2/abc?k=1 now", "see <url> now"),
        ('File "/srv/acme/secret-project/run.py", line 3', 'File "<path>/run.py", line 3'),
        ("in /home/ada l/models/big", "in <path>/models/big"),
        (f"{ROOT}/kernels/gumbel_sample.py:100", "kernels/gumbel_sample.py:100"),
        ("4096 tokens at 3 TB/s, vLLM / Prong", "4096 tokens at 3 TB/s, vLLM / Prong"),
    ],
)
def test_secrets_and_private_paths_are_redacted(line, shown):
    environment = {
        "RUNPOD_AI_API_KEY": "s3cr3t!",
        "ODD_NAME": "a1b2c3d4e5f6g7h8i9j0",
        "KV_CACHE_TOKENS": "4096",
        "HOME": "/home/ada l",
    }
    redact = redactor(environment)
    assert redact(line) == redact(shown) == shown
