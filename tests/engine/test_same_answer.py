"""A job's answer does not depend on how it is scheduled: on a GPU bit for bit, through the Triton
kernels and CUDA graphs, and on the CPU to 1e-4."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from prong.engine.device.graphs import capture_cuda_graph
from tests.quantisation.checkpoints import quantise_model
from tests.support.models import FAMILIES, reference_model, write_tiny_model
from tests.support.rig import Rig, assert_same_choices, choices

# Wide enough to take the tiles, and long enough to cross the segments, that real models do.
SHAPE_FIELDS = "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
GPU_SHAPES = {
    family: dict(zip(SHAPE_FIELDS, shape, strict=True))
    for family, shape in [
        ("qwen3", (4096, 32, 8, 128)),
        ("qwen2", (896, 14, 2, 64)),
        ("mistral", (1024, 4, 2, 256)),
        ("qwen3_moe", (2048, 32, 4, 128)),
        ("gpt_oss", (960, 16, 2, 64)),
        ("qwen3_5_text", (4096, 16, 4, 256)),
        ("qwen3_next", (2048, 16, 2, 256)),
        ("gemma4_text", (1536, 8, 2, 256)),
    ]
}
GPU_SHAPES["mistral"]["sliding_window"] = 600
GPU_SHAPES["qwen3_moe"] |= {"num_experts": 32, "norm_topk_prob": True}
GPU_SHAPES["gpt_oss"] |= {"num_local_experts": 8, "max_position_embeddings": 131_072}
GPU_SHAPES["qwen3_5_text"]["full_attention_interval"] = 2
GPU_SHAPES["qwen3_next"] |= {"full_attention_interval": 2, "num_experts": 32}
GPU_SHAPES["gemma4_text"] |= {
    "sliding_window": 600,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "vocab_size_per_layer_input": 20_000,
}
GPU_CASES = [
    ("qwen3", "bfloat16"),
    ("qwen2", "bfloat16"),
    ("mistral", "float16"),
    ("qwen2", "float32"),
    ("qwen3_moe", "bfloat16"),
    ("qwen3_5_text", "bfloat16"),
    ("qwen3_next", "bfloat16"),
    ("gemma4_text", "bfloat16"),
    # With a checkpoint's format, and the cache's.
    ("qwen3", "bfloat16", "fp8_block", "auto"),
    ("qwen3", "bfloat16", "gptq", "auto"),
    ("qwen2", "bfloat16", "compressed_channel", "fp8"),
    ("qwen2", "float16", "gptq_reordered", "fp8"),
    ("qwen3_moe", "bfloat16", "fp8_block", "auto"),
    ("gpt_oss", "bfloat16", "mxfp4", "auto"),
]
CPU_CASES = [("llama", "cpu"), ("qwen3_5", "cpu"), ("gemma4_unified", "cpu")]
GPU_SIZES = {"pages": 16384, "context": 2048, "prefill_tokens": 8192, "segment": 512}
GPU_SIZES |= {"draws": 256, "partials": 8192}

SAMPLED = {"temperature": 0.9, "seed": 5, "logprobs": 3, "max_tokens": 40, "ignore_eos": True}
PROBES = [
    {**SAMPLED, "temperature": 0},
    {**SAMPLED, "n": 3, "top_p": 0.9, "top_k": 200, "presence_penalty": 0.5},
    # Few tokens repeat soon, which makes for drafts.
    {**SAMPLED, "allowed_token_ids": (7, 8), "repetition_penalty": 1.1},
    {**SAMPLED, "use_beam_search": True, "n": 4, "max_tokens": 20},
]


@pytest.fixture(
    scope="module",
    params=[*CPU_CASES, *(pytest.param(case, marks=pytest.mark.gpu) for case in GPU_CASES)],
    ids="-".join,
)
def setup(request, tmp_path_factory):
    plain = folder = tmp_path_factory.mktemp("model")
    if request.param in CPU_CASES:
        write_tiny_model(folder, **FAMILIES[request.param[0]])
        rig, length, tolerance, dtype = partial(Rig, folder, pages=4096), 150, 1e-4, torch.float32
    else:
        family, dtype = request.param[0], getattr(torch, request.param[1])
        write_tiny_model(
            folder, family, vocab_size=20_000, intermediate_size=4864, **GPU_SHAPES[family]
        )
        rig = partial(
            Rig, folder, device="cuda", dtype=dtype, capture=capture_cuda_graph, **GPU_SIZES
        )
        if request.param[2:]:
            plain = quantise_model(folder, request.param[2])
            rig = partial(rig, settings={"kv_cache_dtype": request.param[3]})
        length, tolerance = 1270, 0
    rig = partial(rig, rows=256)
    prompt = random.Random(0).choices(range(3, 512), k=length)
    alone = [rig(prefix_caching=False).run(prompt, **probe) for probe in PROBES]

    def check(answers):
        for answer, expected in zip(answers, alone, strict=True):
            assert_same_choices(answer, expected, tolerance)

    jobs = [(prompt, probe) for probe in PROBES]
    return SimpleNamespace(
        case=request.param,
        folder=folder,
        plain=plain,
        dtype=dtype,
        rig=rig,
        prompt=prompt,
        jobs=jobs,
        check=check,
    )


@pytest.mark.parametrize("others", [1, 7, 63, 200])
def test_among_other_jobs(setup, others):
    rng, rig, prompt, replies = random.Random(others), setup.rig(), setup.prompt, []
    arrivals = [None] * others + setup.jobs
    for place, job in zip(sorted(rng.sample(range(len(arrivals)), 4)), setup.jobs, strict=True):
        arrivals.remove(job)
        arrivals.insert(place, job)
    for job in arrivals:
        if job is None:
            # Half of them share part of the prompt, and so its attention.
            start = prompt[: rng.choice([0, rng.randrange(len(prompt))])]
            own = rng.choices(range(512), k=rng.randint(1, len(prompt) // 3))
            rig.submit(start + own, max_tokens=rng.randint(5, 45), top_p=0.8, seed=1)
        else:
            replies.append(rig.submit(job[0], **job[1]))
        if rng.random() < 0.1:
            rig.step()
    rig.drain()
    setup.check(map(choices, replies))


def test_on_a_cache_hit(setup):
    rig = setup.rig()
    rig.run([*setup.prompt[:-20], 9, 9, 9], max_tokens=3)
    setup.check(rig.run(prompt, **params) for prompt, params in setup.jobs)
    assert rig.residency.cached_tokens > 3 * len(setup.prompt)


@pytest.mark.parametrize("chunk", [1, 7, 64, 65, 500])
def test_in_any_prefill_chunking(setup, chunk):
    setup.check(setup.rig(prefill_tokens=chunk).run_together(setup.jobs))


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_after_preemption(setup, prefix_caching):
    rig, answers = setup.rig(pages=len(setup.prompt) // 16 + 18, prefix_caching=prefix_caching), []
    for prompt, params in setup.jobs:
        # Older jobs that grow until the probe must make way for them.
        for _ in range(2):
            rig.submit([5] * 14, n=4 - params.get("n", 1) // 2, max_tokens=70, ignore_eos=True)
        reply = rig.submit(prompt, **params)
        probe, started, preempted = list(rig.scheduler.groups)[-1], False, False
        while rig.stepper.busy:
            rig.step()
            preempted |= started and bool(probe.waiting)
            started |= not probe.waiting
        assert preempted
        answers.append(choices(reply))
    setup.check(answers)


def test_eager(setup):
    setup.check(setup.rig(capture=None).run_together(setup.jobs))


def test_with_attention_folded_in_one_program(setup):
    setup.check(setup.rig(partials=1).run_together(setup.jobs))


def test_with_speculation(setup):
    rig = setup.rig(draft_tokens=32)
    if rig.model.recurrent:
        pytest.skip("a recurrent state cannot take a draft back")
    setup.check(rig.run(prompt, **params) for prompt, params in setup.jobs)
    assert 0 < rig.stepper.totals.accepted_tokens < rig.stepper.totals.drafted_tokens


def test_logits_are_as_close_to_float32_as_transformers_own(setup):
    """The last 30 positions of the prompt, which lie past every segment and window."""
    rig, scored = setup.rig(prefill_tokens=len(setup.prompt) - 31, draws=32), 30
    rig.run(setup.prompt, max_tokens=0, prompt_logprobs=0)
    exact, theirs = (
        reference_model(setup.plain, dtype)(torch.tensor([setup.prompt])).logits[
            0, -scored - 1 : -1
        ]
        for dtype in (torch.float32, setup.dtype)
    )
    ours = rig.logits[:scored].cpu()
    # Inputs and cached values in FP8 keep four bits, which transformers does not copy.
    formats = setup.case[2:]
    in_fp8 = formats and formats[0] in ("fp8_block", "compressed_channel")
    share = 0.15 if in_fp8 else 0.04 if "fp8" in formats else 1e-4
    errors = [(each - exact).norm(dim=1) for each in (ours, theirs)]
    # At a near tie, rounding sends a token to another expert and its logits far away.
    own, their = (each.median() if rig.model.experts else each.norm() for each in errors)
    size = exact.norm(dim=1).median() if rig.model.experts else exact.norm()
    assert own <= max(1.1 * their, share * size)
