"""`prong plan`."""

import subprocess
import sys

import pytest

from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.plan import card_bytes, run_plan
from tests.support.cards import CASES, write_card_model
from tests.support.worker import environment


def test_it_reads_the_workers_settings_and_needs_only_a_config(tmp_path):
    config, gpu, settings, *_ = CASES["Qwen3.6-27B-W4A16"]
    command = [sys.executable, "-m", "prong", "plan", write_card_model(tmp_path, config)]
    done = subprocess.run(
        [*command, "--gpu", gpu], env=environment(**settings), capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("fits a GPU that reports 23.5 GiB", "65,536 tokens", "2 jobs of 2,048 tokens"):
        assert words in done.stdout


@pytest.mark.parametrize(
    ("name", "settings", "advice"),
    [
        ("gemma-4-31B", {}, "QUANTIZATION=fp8"),
        ("gemma-4-31B", {"quantization": "fp8"}, "smaller model, or raise GPU_MEMORY"),
        ("Qwen3-32B-AWQ", {"gpu_memory_utilization": 0.5}, "smaller model, or raise GPU_MEMORY"),
        ("Qwen3-32B-AWQ", {"max_model_len": 32_768}, "KV_CACHE_DTYPE=fp8"),
    ],
)
def test_a_model_that_does_not_fit_gets_advice(tmp_path, capsys, name, settings, advice):
    folder = write_card_model(tmp_path, CASES[name].config)
    assert run_plan(EngineConfig(str(folder), **settings), "24") == 1
    (line,) = capsys.readouterr().out.splitlines()
    assert "does not fit" in line and advice in line


def test_a_model_in_transformers_code_is_planned_too(tmp_path, capsys):
    folder = write_card_model(tmp_path, {"model_type": "gpt_neox", "num_hidden_layers": 2})
    assert run_plan(EngineConfig(str(folder)), "24") == 0
    assert "transformers" in capsys.readouterr().out
    assert run_plan(EngineConfig(str(folder)), "3") == 1
    assert "smaller model, or raise GPU_MEMORY" in capsys.readouterr().out


def test_a_cards_size():
    sizes = ["24", "24GB", "24 gb", "23.5GiB", "24064MiB"]
    assert {card_bytes(size) for size in sizes} == {24_064 << 20}
    for size in ("", "0", "-3", "H100", "nan", "24TB"):
        with pytest.raises(StartupError, match="--gpu"):
            card_bytes(size)
