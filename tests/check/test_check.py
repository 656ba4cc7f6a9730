"""`prong check` passes on a sound engine, and fails on planted faults."""

import math
import re
from dataclasses import replace

import pytest

from prong.check.command import difference, run_check
from prong.engine import preparation
from prong.engine.config import EngineConfig
from prong.engine.execution.runner import DecoderRunner
from prong.engine.logprobs import TokenLogprob
from prong.engine.plan import PlacedImage
from prong.engine.request import ChoiceDelta
from prong.engine.search import parallel_sampling as sampling
from prong.engine.vision import placement
from tests.support.adapters import write_adapters
from tests.support.images import write_vision_model
from tests.support.models import write_tiny_model
from tests.worker.test_local import run

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    base = write_vision_model(root / "base", "qwen3_vl")
    modules = write_adapters(base, root)
    return EngineConfig(str(base), device="cpu", lora_modules=modules, max_loras=2)


@on_each_device
def test_the_command_tries_everything_and_passes(folder, device):
    done = run("-m", "prong", "check", MODEL_NAME=folder, DEVICE=device)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" same") == (6 if device == "cpu" else 7)
    assert done.stdout.splitlines()[-1].startswith("The promise holds")


def test_arithmetic_that_depends_on_the_batch_fails_it(folder, monkeypatch, capsys):
    forward = DecoderRunner.forward

    def skewed(runner, plan):
        embedding = runner.decoder.network.embedding
        kept = embedding.clone()
        # Only a crowded step is this large.
        embedding += 1e-3 * (len(plan.token_ids) > 120)
        forward(runner, plan)
        embedding.copy_(kept)

    monkeypatch.setattr(DecoderRunner, "forward", skewed)
    assert run_check(EngineConfig(str(folder), device="cpu")) == 1
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert verdict.startswith("The promise DOES NOT HOLD (batching")
    assert "chunked" not in verdict


def test_noise_that_depends_on_n_fails_it(folder, monkeypatch, capsys):
    begin = sampling.ParallelSampling._begin

    def skewed(search, choice):
        begin(search, choice)
        choice.key ^= search.request.width

    monkeypatch.setattr(sampling.ParallelSampling, "_begin", skewed)
    assert run_check(EngineConfig(str(folder), device="cpu")) == 1
    assert "DOES NOT HOLD (a larger n)" in capsys.readouterr().out


@on_each_device
def test_adapters_and_images_are_tried(seeing, device, capsys):
    assert run_check(replace(seeing, device=device)) == 0
    assert re.search(r"adapters +same.*\n +images +same", capsys.readouterr().out)


def test_keys_that_adapters_or_images_share_fail_it(seeing, monkeypatch, capsys):
    monkeypatch.setattr(preparation, "salted", lambda *_: b"")
    monkeypatch.setattr(
        placement, "PlacedImage", lambda start, stop, _, *rest: PlacedImage(start, stop, b"", *rest)
    )
    assert run_check(seeing) == 1
    assert "DOES NOT HOLD (adapters, images)" in capsys.readouterr().out


def test_a_gpu_is_allowed_no_last_bit_and_no_tie():
    def answer(token, logprob):
        return [ChoiceDelta(0, "", [token], 1, [TokenLogprob(token, logprob)])]

    one = answer(1, -1.0)
    assert difference(answer(1, -1.0), one, 0) == 0
    assert difference(answer(1, math.nextafter(-1, 0)), one, 0) > 0
    assert difference([replace(one[0], cached_tokens=16)], one, 0) == 0
    assert difference([replace(one[0], text="a")], one, 0) > 0
    assert difference(answer(2, -1.0), one, 0) == math.inf
    assert difference(answer(2, -1.00001), one, 1e-4) < 1e-4
    assert difference(answer(2, -1.001), one, 1e-4) == math.inf
