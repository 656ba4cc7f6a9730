import logging
import random
from functools import partial

import pytest
import torch

from prong.engine.drafting import heads, stage
from prong.engine.models import decoder
from prong.engine.models.layers import attention, experts, stream
from prong.engine.sampling import sampler
from prong.engine.search.sequence_output import SequenceOutput
from tests.support.drafters import drafter_settings
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.rig import Rig, assert_same_choices

PROMPT = list(range(3, 60))
JOBS = [
    (PROMPT, {"n": 3, "seed": 1, "max_tokens": 25, "prompt_logprobs": 1, "logprobs": 1}),
    (PROMPT[:40], {"use_beam_search": True, "n": 3, "max_tokens": 12}),
    (PROMPT[5:], {"use_beam_search": True, "n": 3, "max_tokens": 8, "force_words": (("ab",),)}),
    ([*PROMPT, 9], {"temperature": 0, "allowed_token_ids": (7, 8), "max_tokens": 30}),
]


def fail_operations(monkeypatch, when):
    """Each kernel that a step calls may run out of memory instead."""

    def unreliable(operation, *args, **kwargs):
        if when():
            raise torch.OutOfMemoryError("CUDA out of memory")
        operation(*args, **kwargs)

    for module in (decoder, stream, attention, experts, sampler, stage, heads):
        for name, value in vars(module).items():
            if hasattr(value, "__wrapped__") and value.__module__.startswith("prong.kernels"):
                monkeypatch.setattr(module, name, partial(unreliable, value))


@pytest.mark.parametrize("seed", range(4))
def test_running_out_of_memory_anywhere_in_a_step_changes_no_answer(tiny, monkeypatch, seed):
    expected, rng = Rig(tiny).run_together(JOBS), random.Random(seed)
    rig, since_last = Rig(tiny, prefill_tokens=50, draft_tokens=32), [0]

    def now_and_then():
        since_last[0] = 0 if since_last[0] > 200 and rng.random() < 0.03 else since_last[0] + 1
        return not since_last[0]

    fail_operations(monkeypatch, now_and_then)
    for found, answer in zip(rig.run_together(JOBS), expected, strict=True):
        assert_same_choices(found, answer)
    assert rig.scheduler.preemptions > 5


def test_running_out_of_memory_among_experts_changes_no_answer(tmp_path, monkeypatch):
    model = write_tiny_model(tmp_path, **FAMILIES["qwen3_moe"])
    (expected,), rig = Rig(model).run_together(JOBS[:1]), Rig(model)
    counts = rig.stepper.runner.decoder.scratch.routes.counts
    fail_operations(monkeypatch, lambda: counts.any() and not rig.scheduler.preemptions)
    assert_same_choices(*rig.run_together(JOBS[:1]), expected)
    assert rig.scheduler.preemptions


@pytest.mark.parametrize("kind", ["model", "mtp"])
def test_running_out_of_memory_while_drafting_changes_no_answer(tmp_path, monkeypatch, kind):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = write_tiny_model(tmp_path / "model", **FAMILIES["qwen3_5_moe"] | layers)
    jobs = [(PROMPT, {"allowed_token_ids": (7, 8), "temperature": 3, "seed": 0, "max_tokens": 30})]
    (expected,), rng = Rig(model, dtype=torch.float64).run_together(jobs), random.Random(0)
    settings = drafter_settings(kind, model, tmp_path / "drafter")
    rig = Rig(model, dtype=torch.float64, settings=settings, draft_length=lambda: 3)
    is_drafting = [False]

    def within(method, *arguments):
        is_drafting[0] = rig.scheduler.preemptions < 6
        try:
            return method(*arguments)
        finally:
            is_drafting[0] = False

    for name in ("draft", "follow"):
        monkeypatch.setattr(rig.drafter, name, partial(within, getattr(rig.drafter, name)))
    fail_operations(monkeypatch, lambda: is_drafting[0] and rng.random() < 0.015)
    assert_same_choices(*rig.run_together(jobs), expected)
    assert rig.scheduler.preemptions > 2 and rig.stepper.totals.accepted_tokens


def test_a_job_that_always_runs_out_of_memory_is_given_up(tiny, monkeypatch):
    small = (PROMPT[:5], {"seed": 0})
    (expected,), rig = Rig(tiny).run_together([small]), Rig(tiny)
    fail_operations(monkeypatch, lambda: len(rig.scheduler.groups) > 1)
    large, found = rig.run_together([JOBS[0], small])
    assert large.startswith("worker: it ran out of memory")
    assert_same_choices(found, expected)


def test_a_fault_in_one_jobs_bookkeeping_fails_that_job_alone(tiny, monkeypatch, caplog):
    expected, append = Rig(tiny).run_together(JOBS[1:]), SequenceOutput.append

    def faulty(output, *token):
        if output.request.params.seed == 1 and len(output.tokens) == 3:
            raise ValueError("a private " + "prompt")
        append(output, *token)

    monkeypatch.setattr(SequenceOutput, "append", faulty)
    with caplog.at_level(logging.ERROR):
        failed, *others = Rig(tiny).run_together(JOBS)
    assert failed.startswith("worker: an internal error (ValueError)")
    assert "in faulty" in caplog.text and "private prompt" not in caplog.text
    for found, answer in zip(others, expected, strict=True):
        assert_same_choices(found, answer)
