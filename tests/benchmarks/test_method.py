"""The workloads, the floor, and the arithmetic of the report."""

import pytest
import torch

from benchmarks.floor import floor_seconds
from benchmarks.protocol import Outcome, Plan, Trace, latencies, report_workloads
from benchmarks.report import markdown
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import random_model
from benchmarks.workloads import WORKLOADS, Workload


def lengths(jobs):
    return [(len(job["prompt"]), job["sampling_params"]["max_tokens"]) for job in jobs]


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_a_seed_moves_sizes_and_an_attempt_only_the_tokens(workload):
    assert workload.varied(0, 1) == workload
    varied = workload.varied(7, 0.25)
    assert varied == workload.varied(7, 0.25)
    assert varied.prompt_tokens != workload.varied(8, 0.25).prompt_tokens
    assert 0.69 < varied.prompt_tokens[1] / (0.25 * workload.prompt_tokens[1]) < 1.31
    assert (varied.width > 1) == (workload.width > 1)
    assert varied.sampling.get("best_of", varied.width) == varied.width
    first, second = varied.inputs("a"), varied.inputs("b")
    assert lengths(first) == lengths(second)
    assert first[0]["prompt"] != second[0]["prompt"]


@pytest.mark.parametrize(
    ("name", "billions"),
    [("qwen3-8b", 8.19), ("qwen2.5-0.5b", 0.49), ("llama-3.2-3b", 3.21), ("qwen3.5-9b", 8.95)],
)
def test_a_shape_has_its_models_size(name, billions):
    shape = SHAPES[name]
    with torch.device("meta"):
        model = random_model(shape)
    assert round(model.num_parameters() / 1e9, 2) == billions
    assert shape.body_weights == sum(
        p.numel() for p in model.model.layers.parameters() if p.ndim == 2
    )
    assert shape.head_weights == model.lm_head.weight.numel()


def test_the_mixture_of_experts_has_its_models_size_and_active_share():
    shape = SHAPES["qwen3-30b-a3b"]
    with torch.device("meta"):
        assert round(random_model(shape).num_parameters() / 1e9, 1) == 30.5
    assert (shape.body_weights + 2 * shape.head_weights) / 1e9 == pytest.approx(3.3, abs=0.06)


def test_the_floor_of_one_token_is_one_read_of_the_weights():
    shape = SHAPES["qwen3-8b"]
    seconds = floor_seconds(Workload(1, 1, (1, 1), (1, 1), {}), shape, 1e12, 1e18)
    assert seconds == pytest.approx(2 * (6.946e9 + 0.622e9) / 1e12, rel=1e-3)


def test_latencies_are_nearest_rank_percentiles():
    traces = [Trace([5, 5 + job / 1000, 6, 6.002, 6.004]) for job in range(1, 101)]
    figures = latencies(traces)
    assert figures["first_token_ms"] == pytest.approx({"p50": 50, "p99": 99})
    assert figures["inter_token_ms"] == pytest.approx({"p50": 2, "p99": 996})


def test_a_system_that_skips_work_gets_no_time():
    with pytest.raises(RuntimeError, match="asked for 512 tokens and got 511"):
        report_workloads(Plan("", ["single"], 0, 1, 1), lambda *_: Outcome([Trace(tokens=511)]))


def test_the_table_shows_a_loss_and_a_failure_plainly():
    page = markdown(
        {
            "shape": "tiny",
            "seed": 0,
            "scale": 1,
            "repeats": 2,
            "machine": {"device": "a card", "cuda": "13.0", "bytes_per_second": 1, "flops": 1},
            "floor": {"single": {"seconds": 1}, "beam": {"seconds": 2}},
            "prong": {"single": {"seconds": 4}, "beam": {"seconds": 250}},
            "vllm": {"single": {"seconds": 3}, "error": "it crashed"},
        }
    )
    assert "| `single` | 4.00 | 3.00 | 1.00 | 0.750x | 4.00x |" in page
    assert "| `beam` | 250 | - | 2.00 | - | 125x |" in page
    assert "Incomplete: it crashed." in page
