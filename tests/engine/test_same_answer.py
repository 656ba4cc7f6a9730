"""A job's answer does not depend on how it is scheduled: on a GPU bit for bit, through the Triton
kernels and CUDA graphs, and on the CPU to 1e-4."""

import itertools
import random
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from prong.kernels import attention_items
from tests.support.adapters import with_adapters, write_adapters
from tests.support.checkpoints import quantise_model
from tests.support.drafters import drafter_settings
from tests.support.gpu import ON_CARD, VIRTUAL, large, launches, slow
from tests.support.images import RandomImage, image_prompt, taking_images
from tests.support.models import FAMILIES, reference_model, write_tiny_model
from tests.support.rig import Rig, assert_same_choices, choices

# On a card, wide enough to take the tiles, and long enough to cross the segments, that real models
# do. The virtual GPU keeps their heads' size and grouping, with short segments.
WINDOW, VOCAB, INNER = (600, 20_000, 4864) if ON_CARD else (70, 512, 256)
SHAPES = {
    "qwen3": (4096, 32, 8, 128),
    "qwen2": (896, 14, 2, 64),
    "mistral": (1024, 4, 2, 256),
    "qwen3_moe": (2048, 32, 4, 128),
    "gpt_oss": (960, 16, 2, 64),
    "qwen3_5_text": (4096, 16, 4, 256),
    "qwen3_next": (2048, 16, 2, 256),
    "gemma4_text": (1536, 8, 2, 256),
}
EXPERTS = {"num_experts": 32}
HYBRID = {"full_attention_interval": 2}
if not ON_CARD:
    EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
OPTIONS = {
    "mistral": {"sliding_window": WINDOW},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 8, "max_position_embeddings": 131_072},
    "qwen3_5_text": HYBRID,
    "qwen3_next": HYBRID | EXPERTS,
    "gemma4_text": {
        "sliding_window": WINDOW,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "vocab_size_per_layer_input": VOCAB,
    },
}
# A family and a dtype, and then a checkpoint's format and the cache's.
QUICK_GPU_CASES = [
    ("qwen2", "bfloat16"),
    ("qwen3_5_text", "bfloat16"),
    ("qwen3_moe", "bfloat16", "fp8_block", "auto"),
]
SLOW_GPU_CASES = [
    ("qwen3", "bfloat16"),
    ("mistral", "float16"),
    ("qwen2", "float32"),
    ("qwen3_moe", "bfloat16"),
    ("qwen3_next", "bfloat16"),
    ("gemma4_text", "bfloat16"),
    ("qwen3", "bfloat16", "fp8_block", "auto"),
    ("qwen3", "bfloat16", "gptq", "auto"),
    ("qwen2", "bfloat16", "compressed_channel", "fp8"),
    ("qwen2", "float16", "gptq_reordered", "fp8"),
    ("gpt_oss", "bfloat16", "mxfp4", "auto"),
]
GPU_CASES = [
    *(pytest.param(case, marks=pytest.mark.gpu) for case in QUICK_GPU_CASES),
    *(pytest.param(case, marks=[pytest.mark.gpu, pytest.mark.slow]) for case in SLOW_GPU_CASES),
]
MIXED_CASES = [("qwen3_5_text", "bfloat16"), ("gemma4_text", "bfloat16")]
CPU_CASES = [("llama", "cpu"), ("qwen3_5", "cpu"), ("gemma4_unified", "cpu")]
CARD_SIZES = {"pages": 16384, "context": 2048, "prefill_tokens": 8192, "segment": 512}
CARD_SIZES |= {"draws": 256, "partials": 8192}


def write_gpu_model(folder, family):
    hidden, heads, kv_heads, head_dim = SHAPES[family]
    if not ON_CARD:
        hidden, heads, kv_heads = 128, heads // kv_heads, 1
    write_tiny_model(
        folder, family, vocab_size=VOCAB, intermediate_size=INNER, hidden_size=hidden,
        num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=head_dim,
        **OPTIONS.get(family, {}),
    )  # fmt: skip


TOKENS = 20 if VIRTUAL else 40
SAMPLED = {"temperature": 0.9, "seed": 5, "logprobs": 3, "max_tokens": TOKENS, "ignore_eos": True}
PROBES = [
    {**SAMPLED, "temperature": 0},
    {**SAMPLED, "n": 3, "top_p": 0.9, "top_k": 200, "presence_penalty": 0.5},
    # Few tokens repeat soon, which makes for drafts.
    {**SAMPLED, "allowed_token_ids": (7, 8), "repetition_penalty": 1.1},
    {**SAMPLED, "use_beam_search": True, "n": 4, "max_tokens": TOKENS // 2},
]


@pytest.fixture(scope="module", params=[*GPU_CASES, *CPU_CASES], ids="-".join)
def setup(request, tmp_path_factory):
    plain = folder = tmp_path_factory.mktemp("model")
    rig, length = partial(Rig, folder, pages=4096, rows=256), 150
    if request.param in CPU_CASES:
        write_tiny_model(folder, **FAMILIES[request.param[0]])
        tolerance, dtype = 1e-4, torch.float32
    else:
        write_gpu_model(folder, request.param[0])
        tolerance, dtype = 0, getattr(torch, request.param[1])
        rig = partial(rig, device="cuda", dtype=dtype)
        if ON_CARD:
            rig, length = partial(rig, **CARD_SIZES), 1270
        if request.param[2:]:
            plain = quantise_model(folder, request.param[2])
            rig = partial(rig, settings={"kv_cache_dtype": request.param[3]})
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
        alone=alone,
        check=check,
    )


@pytest.mark.parametrize("others", [slow(1), 11, large(63), large(200)])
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
            rig.submit(start + own, max_tokens=rng.randint(5, TOKENS + 5), top_p=0.8, seed=1)
        else:
            replies.append(rig.submit(job[0], **job[1]))
        if rng.random() < 0.1:
            rig.step()
    rig.drain()
    setup.check(map(choices, replies))


@pytest.mark.slow
def test_on_a_cache_hit(setup):
    rig = setup.rig()
    rig.run([*setup.prompt[:-20], 9, 9, 9], max_tokens=3)
    setup.check(rig.run(prompt, **params) for prompt, params in setup.jobs)
    assert rig.cache_manager.cached_tokens > 3 * len(setup.prompt)


@pytest.mark.parametrize("chunk", [large(1), slow(7), slow(64), 65, slow(500)])
def test_in_any_prefill_chunking(setup, chunk):
    setup.check(setup.rig(prefill_tokens=chunk).run_together(setup.jobs))


@pytest.mark.slow
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_after_preemption(setup, prefix_caching):
    rig, answers = setup.rig(prefix_caching=prefix_caching), []
    pool = rig.cache_manager.pool
    for prompt, params in setup.jobs:
        # An older job needs a page after the probe's fifth step, when only the probe has any.
        older = rig.submit([5] * 11, max_tokens=8, ignore_eos=True)
        reply = rig.submit(prompt, **params)
        probe = list(rig.scheduler.groups)[-1]
        for _ in range(5):
            rig.step()
        assert not probe.waiting
        taken = [pool.take() for _ in range(pool.free)]
        while rig.stepper.busy and not probe.waiting:
            rig.stepper.step()
        assert probe.waiting and probe.waiting[0].output_ids
        older.abort()
        pool.release(taken)
        rig.drain()
        answers.append(choices(reply))
    setup.check(answers)


@pytest.mark.parametrize("setup", GPU_CASES, indirect=True, ids="-".join)
def test_eager_and_with_no_kernel_that_start_up_missed(setup):
    rig = setup.rig(graphs=False)
    with launches() as at_start:
        rig.runner.load_kernels()
    with launches() as later:
        setup.check(rig.run_together(setup.jobs))
    assert len(later) > 10 and later <= at_start


@pytest.mark.slow
def test_with_attention_folded_in_one_program(setup):
    setup.check(setup.rig(partials=1).run_together(setup.jobs))


@pytest.mark.slow
@pytest.mark.parametrize("setup", GPU_CASES, indirect=True, ids="-".join)
def test_when_sequences_share_part_of_a_segment(setup, monkeypatch):
    forked = setup.rig(segment=512).run_together(setup.jobs)
    monkeypatch.setattr(attention_items, "KEY_TILE", 512)
    for answer, apart in zip(forked, setup.rig(segment=512).run_together(setup.jobs), strict=True):
        assert_same_choices(answer, apart, 0)


def test_with_speculation(setup):
    rig = setup.rig(draft_tokens=32)
    setup.check(rig.run(prompt, **params) for prompt, params in setup.jobs)
    totals = rig.stepper.totals
    assert 0 < totals.accepted_tokens < totals.drafted_tokens


def with_drafter(family, kind, is_quick=False):
    case = next(case for case in QUICK_GPU_CASES + SLOW_GPU_CASES if case[0] == family)
    marks = [pytest.mark.gpu, *[pytest.mark.slow] * (not is_quick)]
    return pytest.param(case, kind, marks=marks, id=f"{family}-{kind}")


DRAFTED = [
    with_drafter("qwen2", "eagle3", is_quick=True),
    with_drafter("qwen3_5_text", "mtp", is_quick=True),
    *(with_drafter(family, "model") for family in ("qwen2", "mistral", "qwen3_5_text")),
    *(with_drafter(family, "eagle3") for family in ("mistral", "qwen3_5_text", "qwen3_moe")),
]


@pytest.mark.parametrize(("setup", "kind"), DRAFTED, indirect=["setup"])
def test_with_a_drafter_and_preemption(setup, kind, tmp_path):
    model, lengths = (
        shutil.copytree(setup.folder, tmp_path / "model"),
        itertools.cycle([3, 3, 0, 5]),
    )
    settings = drafter_settings(kind, model, tmp_path / "drafter")
    rig = setup.rig.func(
        model, **setup.rig.keywords | {"settings": settings}, draft_length=lambda: next(lengths)
    )
    with launches() as at_start:
        rig.runner.load_kernels()
        rig.drafter.load_kernels()
    with launches() as later:
        # It soon needs a page, which the others must give up.
        older = [5] * 11, {"max_tokens": 14, "ignore_eos": True, "use_beam_search": True, "n": 2}
        setup.check(rig.run_squeezed([older, *setup.jobs], after=4)[1:])
    assert later <= at_start
    assert 0 < rig.stepper.totals.accepted_tokens < rig.stepper.totals.drafted_tokens


@pytest.mark.parametrize(
    "setup",
    [
        GPU_CASES[0],
        *(pytest.param(case, marks=[pytest.mark.gpu, pytest.mark.slow]) for case in MIXED_CASES),
    ],
    indirect=True,
    ids="-".join,
)
def test_with_adapters_and_images(setup, tmp_path):
    """Jobs of the same token ids, which only their adapters and images tell apart."""
    adapters = with_adapters(setup.folder, write_adapters(setup.folder, tmp_path), slots=1)
    rig = partial(setup.rig, equip=lambda *each: adapters(*each) | taking_images(*each))
    solo, params = rig(prefix_caching=False), SAMPLED | {"max_tokens": 4, "n": 2}
    jobs = [
        (
            image_prompt(solo.model, [5] * 20, RandomImage(seed), [6] * 30, dtype=setup.dtype),
            params | {"adapter": adapter},
        )
        for seed, adapter in ((0, None), (1, None), (0, "a"), (0, "b"))
    ]
    alone = [solo.run(prompt, **fields) for prompt, fields in jobs]
    assert len({choices[0].cumulative_logprob for choices in alone}) == len(jobs)
    together = rig(prefill_tokens=31)
    *answers, plain = together.run_together([*jobs, *jobs[1:3], setup.jobs[0]])
    for found, expected in zip(answers, alone + alone[1:3], strict=True):
        assert_same_choices(found, expected, 0)
    assert_same_choices(plain, setup.alone[0], 0)
    assert together.cache_manager.cached_tokens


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
