"""What can be known of the GPU path on a CPU: the interpreter, a stand-in graph, a dry GPU."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from prong.kernels import launch
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.rig import Rig, assert_same_choices

PROMPT = list(range(3, 80))
JOBS = [
    (PROMPT, {"n": 2, "seed": 1, "top_k": 20, "top_p": 0.9, "presence_penalty": 1, "logprobs": 2}),
    ([*PROMPT[:70], 9], {"temperature": 0, "min_tokens": 2, "logit_bias": {2: 9.0}}),
    ([8, 9, 10], {"use_beam_search": True, "n": 2, "prompt_logprobs": 1}),
]


def jobs(max_tokens):
    return [(prompt, {"max_tokens": max_tokens, **params}) for prompt, params in JOBS]


@pytest.mark.parametrize("family", ["qwen3", "qwen2_sliding"])
def test_whole_jobs_through_the_triton_kernels(tmp_path, request, family):
    folder = write_tiny_model(tmp_path, **FAMILIES[family])
    expected = Rig(folder).run_together(jobs(3))
    rig = Rig(folder, device=request.getfixturevalue("triton_device"))
    for found, twin in zip(rig.run_together(jobs(3)), expected, strict=True):
        assert_same_choices(found, twin)


class OnlyViews(TorchDispatchMode):
    """Graphs own no memory and hold nothing but kernels, so torch may only make views."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.is_view, f"{operation} inside a graph"
        return operation(*args, **(kwargs or {}))


def stand_in_capture(work):
    """As a CUDA graph does, runs nothing now and later replays the frozen launches."""
    launches = []
    with pytest.MonkeyPatch.context() as patch, OnlyViews():
        patch.setattr(launch, "perform", lambda *call: launches.append(call))
        work()
    return lambda: [launch.perform(*call) for call in launches] and None


def test_replayed_steps_equal_eager_ones(tiny):
    captured = []
    graphed = Rig(tiny, capture=lambda work: captured.append(work) or stand_in_capture(work))
    eager = Rig(tiny)
    for round_of_jobs in (jobs(20), jobs(9)[1:], [(PROMPT[::-1], {"n": 20, "seed": 0})] * 2):
        answers = (rig.run_together(round_of_jobs) for rig in (graphed, eager))
        for found, expected in zip(*answers, strict=True):
            assert_same_choices(found, expected, tolerance=0)
    assert 6 <= len(captured) < graphed.stepper.totals.steps / 10


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.clone, torch.Tensor.nonzero])
def test_the_stand_in_refuses_reads_and_allocations(read):
    count = torch.ones(1)
    with pytest.raises(AssertionError, match="inside a graph"):
        stand_in_capture(lambda: read(count))


TARGETS = launch.SHARED_MEMORY if os.environ.get("PRONG_ALL_TARGETS") else [86, 90]


@pytest.mark.parametrize("capability", TARGETS)
def test_real_steps_compile_and_need_no_variant_that_start_up_missed(capability):
    """In a process of its own, since this one's kernels were built for the interpreter."""
    command = [sys.executable, "-m", "tests.support.dry_run", str(capability)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
