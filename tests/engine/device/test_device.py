"""A worker uses its GPU or says why it cannot, and a GPU's faults end the start, not a job."""

import json
import logging
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_model
from prong.engine.checkpoint.hub import fetch_weights
from prong.engine.checkpoint.tensors import copy_tensors
from prong.engine.config import EngineConfig
from prong.engine.device import selection
from prong.engine.device.selection import choose_device
from prong.engine.errors import StartupError
from prong.engine.execution import budget
from prong.engine.models import decoder
from prong.engine.models.config.description import read_description
from prong.engine.models.network import Network
from prong.engine.request import SamplingParams
from prong.service.startup import load_engine
from tests.support.gpu import memory_left, slow
from tests.support.models import FAMILIES, SMOL, reference_model, write_tiny_model
from tests.support.rig import Rig, assert_same_choices, choices
from tests.support.worker import HANDLER, python

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update"
SMALL = {"kv_cache_tokens": 256, "max_num_seqs": 16, "max_num_batched_tokens": 16}
FIRST_CAPTURE = """
import torch
from prong.engine.device.graphs import Graphs, capture_cuda_graph
from tests.support.gpu import memory_left

count, graphs = torch.zeros(1, device="cuda"), Graphs(capture_cuda_graph)
with memory_left(0):
    for _ in range(3):
        graphs.run("refused", lambda: count.add_(1))
for _ in range(3):
    graphs.run("captured", lambda: count.add_(10))
print(int(count))
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One whose driver is too old for torch. Returns its folder of device files, empty."""

    def refuse():
        raise RuntimeError(OLD_DRIVER)

    (tmp_path / "version").write_text("550.54.15\n")
    (tmp_path / "nvidiactl").touch()
    monkeypatch.delenv("RUNPOD_GPU_COUNT", raising=False)
    monkeypatch.setattr(selection, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(selection, "_DRIVER_VERSION", tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", refuse)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return tmp_path


@pytest.mark.parametrize("sign", ["variable", "device file", "setting"])
def test_a_gpu_that_cannot_be_used_is_refused_unless_the_cpu_is_asked_for(
    machine, monkeypatch, sign
):
    monkeypatch.setenv("RUNPOD_GPU_COUNT", "1" if sign == "variable" else "0")
    if sign == "device file":
        (machine / "nvidia3").touch()
    with pytest.raises(StartupError, match=r"too old.*driver 550\.54\.15.*CUDA 13\.0.*DEVICE=cpu"):
        choose_device(EngineConfig("", device="cuda" if sign == "setting" else "auto"))
    assert choose_device(EngineConfig("", device="cpu")).type == "cpu"


def test_a_machine_with_no_gpu_takes_the_cpu(machine):
    assert choose_device(EngineConfig("")).type == "cpu"


@triton.jit
def _write_nowhere(out):
    tl.store((out.to(tl.pointer_type(tl.int8)) + 1).to(tl.pointer_type(tl.int32)), 1)


@pytest.mark.gpu
@pytest.mark.virtual  # A card's context would not survive it.
def test_a_fault_in_the_first_real_step_ends_the_start(tiny, monkeypatch, caplog):
    def faulty(hidden, embedding, table, *others, embed=decoder.embed):
        embed(hidden, embedding, table, *others)
        if table[0]:
            _write_nowhere[(1,)](table)

    monkeypatch.setattr(decoder, "embed", faulty)
    with caplog.at_level(logging.INFO), pytest.raises(StartupError, match="the GPU failed"):
        load_engine(EngineConfig(str(tiny), **SMALL))
    assert "is ready" not in caplog.text


@pytest.mark.gpu
def test_too_little_memory_ends_the_start_with_what_to_change(tiny):
    with memory_left(0), pytest.raises(StartupError, match="lower GPU_MEMORY_UTILIZATION"):
        load_engine(EngineConfig(str(tiny), max_num_seqs=16, kv_cache_tokens=2**20))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", slow("qwen3_5_moe"), slow("gemma4_unified")])
def test_the_warm_up_changes_no_answer(tmp_path, family):
    job = {"max_tokens": 3, "seed": 1, "logprobs": 1}
    with load_engine(
        EngineConfig(str(write_tiny_model(tmp_path, **FAMILIES[family])), **SMALL)
    ) as engine:
        assert (engine.device_type, engine.stats().steps) == ("cuda", 0)
        found = choices(engine.submit(engine.prepare([[5, 6, 7]], SamplingParams(**job)), False))
    rig = Rig(tmp_path, device="cuda", dtype=torch.bfloat16, prefill_tokens=16)
    assert_same_choices(found, rig.run([5, 6, 7], **job), tolerance=0)


@pytest.mark.gpu
def test_a_first_capture_with_no_memory_runs_eagerly():
    assert python("-c", FIRST_CAPTURE) == "33\n"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "settings"),
    [("plain", {"quantization": "fp8"}), *(slow(form, {}) for form in ("int4", "nvfp4", "plain"))],
)
def test_repacking_fits_in_the_reserve(tmp_path, form, settings):
    """Two layers have more matrices than there are readers. Plain ones change their dtype."""
    sizes = {"vocab": 512, "layers": 2, "hidden": 2048, "intermediate": 4096, "heads": 16}
    write_model(replace(SHAPES["qwen3-8b"], form=form, **sizes), tmp_path)
    config = EngineConfig(str(tmp_path), **settings)
    model = read_description(tmp_path, config)
    weights = Network(model, torch.float16, "cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    copy_tensors(weights.locate(fetch_weights(config)))
    # The rest is for loaded kernels.
    assert torch.cuda.max_memory_reserved() - before <= 0.6 * budget.GPU_RESERVE
    assert torch.cuda.memory_reserved() == before


@pytest.mark.gpu
@pytest.mark.hub
@pytest.mark.slow
def test_the_handler_gives_transformers_tokens_on_real_weights():
    prompt = [504, 3575, 282, 4649, 314]
    job = {"prompt": prompt, "temperature": 0, "max_tokens": 4, "return_token_ids": True}
    printed = python(HANDLER, "--test_input", json.dumps({"input": job}), DEVICE="cuda")
    [[choice]] = json.loads(printed)["output"]
    expected = reference_model(SMOL).generate(torch.tensor([prompt]), max_new_tokens=4)
    assert prompt + choice["token_ids"] == expected[0].tolist()
    assert choice["text"].startswith(" Paris.")


def test_a_missing_compiler_is_not_blamed_on_the_gpu():
    faults = selection.gpu_faults_end_the_start(torch.device("cuda"))
    with pytest.raises(StartupError, match="install gcc"), faults:
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable")
