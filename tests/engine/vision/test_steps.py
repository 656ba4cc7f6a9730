"""Images in the engine's steps: the prefix cache, choices, beams, preemption and graphs."""

import pytest
import torch

from tests.support.gpu import launches, slow
from tests.support.images import RandomImage, image_prompt, taking_images
from tests.support.rig import Rig, assert_same_choices

GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 3, "ignore_eos": True}
TEXT = list(range(40, 59))


def two_images(rig, first=0, second=1, dtype=torch.float32):
    parts = (TEXT, RandomImage(first, 5, 7), TEXT[:3], RandomImage(second, 6, 3), TEXT)
    return image_prompt(rig.model, *parts, dtype=dtype)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_only_the_same_image_finds_cached_keys(vision_model, family):
    rig, fresh = (
        Rig(vision_model(family), equip=taking_images, prefix_caching=each)
        for each in (True, False)
    )
    # The images take positions 19 to 53, and 57 to 74.
    for seeds, cached in [((0, 1), 0), ((0, 1), 80), ((2, 1), 16), ((0, 2), 48), ((1, 0), 16)]:
        (found,) = rig.run(two_images(rig, *seeds), **GREEDY)
        assert_same_choices([found], fresh.run(two_images(rig, *seeds), **GREEDY))
        assert found.cached_tokens == cached


@pytest.mark.parametrize(
    ("family", "blocks"), [("qwen3_vl_moe", 0), ("qwen3_5", 6), ("gemma4_moe", 8)]
)
def test_choices_and_beams_are_the_same_in_a_pool_that_preempts(vision_model, family, blocks):
    roomy = Rig(vision_model(family), equip=taking_images, prefix_caching=False)
    sizes = {"prefill_tokens": 36, "pages": 16, "blocks": blocks, "context": 160}
    tight = Rig(vision_model(family), equip=taking_images, **sizes)
    longer = GREEDY | {"max_tokens": 22}
    jobs = [
        (two_images(roomy), longer),
        (two_images(roomy, 2, 3), longer | {"n": 2, "temperature": 1, "seed": 1}),
        (TEXT, longer),
        (two_images(roomy, 0, 4), {"n": 2, "use_beam_search": True, "max_tokens": 5}),
    ]
    for found, (prompt, params) in zip(tight.run_together(jobs), jobs, strict=True):
        assert_same_choices(found, roomy.run(prompt, **params))
    assert tight.scheduler.preemptions


@pytest.mark.parametrize(
    "family",
    ["qwen3_vl", *map(slow, ["qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4_moe", "gemma4"])],
)
def test_a_gpu_gives_the_same_bits_in_any_chunks_and_beside_any_job(gpu, vision_model, family):
    folder, dtype = vision_model(family), torch.bfloat16
    options = {"equip": taking_images, "prefix_caching": False, "context": 128, "pages": 64}
    whole, cut = (
        Rig(folder, device=gpu, dtype=dtype, rows=4, prefill_tokens=size, **options)
        for size in (128, 36)
    )
    params = GREEDY | {"max_tokens": 2}
    jobs = [(TEXT[:5], params), (two_images(whole, dtype=dtype), params)]
    with launches() as seen:
        alone = [whole.run(TEXT[:5], **params)]
    assert not any("features" in name for name, _ in seen)
    alone.append(whole.run(jobs[1][0], **params))
    # The second time, every step is a graph.
    for _ in range(2):
        for found, expected in zip(cut.run_together(jobs), alone, strict=True):
            assert_same_choices(found, expected, tolerance=0)


@pytest.mark.parametrize("family", [*map(slow, ["qwen3_vl", "gemma3", "gemma4_moe", "gemma4"])])
def test_the_kernels_agree_with_their_twins(gpu, vision_model, family):
    rigs = [
        Rig(vision_model(family), device=each, equip=taking_images, prefill_tokens=36, rows=4)
        for each in (gpu, "cpu")
    ]
    assert_same_choices(*(rig.run(two_images(rig), **GREEDY) for rig in rigs), tolerance=1e-3)
