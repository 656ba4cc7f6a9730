"""Random arrivals, forks, beams, grammars, adapters, images, drafts, cancels and preemptions in a
very small cache.

PRONG_SIMULATIONS sets the number of runs, of 40 jobs each.
"""

import os
import random
from itertools import pairwise

import pytest
import torch

from prong.engine import output_stream, preparation
from prong.engine.errors import RequestError
from prong.engine.models.config.description import read_description
from prong.engine.request import Structure
from prong.engine.sampling import sampler
from prong.engine.scheduling import kv_cache_manager as cache_manager
from prong.engine.scheduling.batch_builder import BatchBuilder
from prong.engine.scheduling.blocks import BlockPool
from prong.engine.scheduling.pages import PagePool
from prong.engine.scheduling.sequence_group import Prompt
from prong.engine.scheduling.sliding_window import least_pages
from prong.engine.search import host_work
from tests.support.adapters import KINDS, check_slots, with_adapters, write_adapters
from tests.support.drafters import drafter_settings
from tests.support.images import RandomImage, image_prompt, taking_images
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.rig import Rig, assert_same_choices, outcome

JOBS = 40
NO_DRAFTER = {"speculative_config": {"method": "ngram"}}
STRUCTURES = [Structure("regex", "[a-h ]{3,25}"), Structure("grammar", "start: /[a-h ]{3,25}/")]


def random_job(rng, prefixes, model, side):
    """`side` is the most rows and columns of an image."""
    prompt = rng.choice(prefixes)[: rng.randrange(140)] + rng.choices(
        range(3, 512), k=rng.randint(1, 20)
    )
    params = {"seed": rng.randrange(100), "max_tokens": rng.choice([0, 1, 2, 9, 17, 35])}
    options = {
        "n": rng.choice([2, 3, 5, 18]),
        "use_beam_search": True,
        "temperature": rng.choice([0, 0.6, 2]),
        "top_k": 9,
        "top_p": 0.8,
        "logprobs": 2,
        "prompt_logprobs": 1,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "logit_bias": {2: 4.0},
        "allowed_token_ids": (2, 70, 71),
        "no_repeat_ngram_size": 3,
        "min_tokens": min(5, params["max_tokens"]),
        "stop": ("e ", "th"),
        "structure": rng.choice(STRUCTURES),
        "cache_salt": "pepper",
        "adapter": rng.choice([*KINDS]),
    }
    params |= {name: value for name, value in options.items() if rng.random() < 0.25}
    if params.get("use_beam_search"):
        params.setdefault("n", rng.randint(1, 4))
    if params.get("use_beam_search") and rng.random() < 0.3 and params["max_tokens"]:
        params["force_words"] = (("ab",),)
    if rng.random() < 0.3:
        # Images whose tokens are the same stand at the same places, after a common prefix.
        parts = [prompt[:10], RandomImage(rng.randrange(2), side, side), prompt[10:40] or [4]]
        parts += [RandomImage(rng.randrange(2), 1, side), prompt[65:] or [4]]
        prompt = image_prompt(model, *parts, dtype=torch.float64)
    return prompt, params


@pytest.fixture(scope="module", params=["llama", "qwen3_5", "gemma4_unified"])
def case(request, tmp_path_factory):
    """A model's folder, the rigs' `equip`, and the settings of no drafter and of each."""
    folder = tmp_path_factory.mktemp("simulation")
    model = write_tiny_model(folder / "model", **FAMILIES[request.param])
    adapters = with_adapters(model, write_adapters(model, folder), slots=2)
    kinds = ["model", "eagle3", *["mtp"] * (request.param == "qwen3_5")]
    drafters = [drafter_settings(kind, model, folder / f"{kind}-drafter") for kind in kinds]
    return (
        model,
        lambda *arguments: adapters(*arguments) | taking_images(*arguments),
        [NO_DRAFTER, *drafters],
    )


def check_sharing_at_each_step(rig):
    """A GPU reads what two spans share through either one's row, so an over-claim would read
    another job's keys. The twin reads each row's own, and would never show it."""
    forward, cache, window = rig.runner.forward, rig.runner.decoder.cache, rig.model.window

    def checked(plan):
        forward(plan)
        spans = plan.span_columns().T.tolist()
        for (before, start_before, *_), (row, start, _, _, shared, _) in pairwise(spans):
            assert torch.equal(*cache.slot_table[[before, row], :shared]), "an over-claim"
            if rig.capacity.window:
                # Two jobs may each hold a copy of these, and only as far back as they see.
                seen = slice(max(start - window + 1, start_before - window + 1, 0), shared)
                slots = cache.side_table[[before, row], seen]
                torch.testing.assert_close(*cache.layer(True, 0)[1][slots])

    rig.runner.forward = checked


def simulate(case, seed, patch):
    model, equip, drafters = case
    rng, clock = random.Random(seed), random.Random(seed)
    # A call's turn at the host ends anywhere, and unread streams pause their calls.
    patch.setattr(host_work, "thread_time", lambda: 1000 * (clock.random() < 0.1))
    patch.setattr(output_stream, "MAX_UNREAD_BYTES", 2000)
    described, prefill_tokens = read_description(model), rng.choice([5, 33, 200])
    pages, blocks = rng.choice([28, 40]), 0
    # From the least that a worker starts with, so that each kind must make way for the other.
    if described.recurrent:
        pages, blocks = 14, rng.choice([2, 4, 6, 11])
    if described.window:
        pages, blocks = 14, least_pages(described.window, prefill_tokens, 200) + rng.randrange(9)
    # In float32 the CPU's rounding varies with the batch, and now and then tips a near tie.
    rig = Rig(
        model,
        dtype=torch.float64,
        pages=pages,
        blocks=blocks,
        rows=rng.choice([5, 9, 30]),
        context=200,
        prefill_tokens=prefill_tokens,
        draws=rng.choice([3, 32]),
        draft_tokens=rng.choice([0, 24]),
        prefix_caching=rng.random() < 0.8,
        overlaps=seed % 5 != 4,
        equip=equip,
        settings=drafters[seed % len(drafters)],
        draft_length=lambda: clock.choice([0, 1, 3, 7]),
    )
    check_sharing_at_each_step(rig)
    solo = Rig(
        model,
        dtype=torch.float64,
        context=200,
        prefix_caching=False,
        equip=equip,
        settings=NO_DRAFTER,
    )
    prefixes = [rng.choices(range(3, 512), k=140) for _ in range(2)]
    jobs, cancelled = [], set()
    while len(jobs) < JOBS:
        if rng.random() < 0.25:
            prompt, params = random_job(rng, prefixes, rig.model, 2 if prefill_tokens == 5 else 4)
            try:
                jobs.append((rig.submit(prompt, rng.random() < 0.5, **params), prompt, params))
            except RequestError as error:
                assert error.field == "beam_width"
        if jobs and rng.random() < 0.05:
            victim = rng.choice(jobs)[0]
            victim.abort()
            cancelled.add(victim)
        rig.step()
        check_slots(rig.scheduler, rig.runner.adapter_slots)
    patch.setattr(output_stream, "MAX_UNREAD_BYTES", 10**9)
    for reply, *_ in jobs:
        reply.notify()
    rig.drain()

    for reply, prompt, params in jobs:
        # Nothing has read a stream yet, so its deltas come merged, as an unstreamed answer does.
        found = outcome(reply)
        if not (reply in cancelled and found == "job: it was cancelled"):
            assert_same_choices(found, *solo.run_together([(prompt, params)]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("PRONG_SIMULATIONS", 4))))
def test_every_job_equals_its_solo_run_and_nothing_is_held(case, seed, monkeypatch):
    simulate(case, seed, monkeypatch)


def digests_that_forget_the_prefix(digests, tokens, pages, salt, marks):
    digests += [bytes([page]) for page in range(len(digests), pages)]


def release_all_but_one(pool, pages, release=PagePool.release):
    release(pool, pages[:-1] if len(pages) == 3 else pages)


def share_one_more(builder, stem, shared=BatchBuilder._shared_with_last):
    return (count := shared(builder, stem)) and count + 1


PLANTED_FAULTS = {
    "spans that claim to share too much": (BatchBuilder, "_shared_with_last", share_one_more),
    "a leak": (PagePool, "release", release_all_but_one),
    "a false cache hit": (cache_manager, "extend_digests", digests_that_forget_the_prefix),
    "images that share keys": (Prompt, "marks", lambda prompt: {}),
    "adapters that share keys": (preparation, "salted", lambda salt, more: b""),
    "beams that keep their rows": (sampler, "follow_beams", lambda *_, **__: None),
}


@pytest.mark.parametrize("case", ["llama"], indirect=True)
@pytest.mark.parametrize("fault", PLANTED_FAULTS)
def test_a_planted_fault_is_caught(case, monkeypatch, fault):
    monkeypatch.setattr(*PLANTED_FAULTS[fault])
    # Beams that are not followed read a token that nothing wrote.
    with pytest.raises((AssertionError, IndexError)):
        for seed in range(3):
            simulate(case, seed, monkeypatch)


def evict_no_pages(pool, block, digest):
    pool._stop_filling(block)


@pytest.mark.parametrize("case", ["qwen3_5"], indirect=True)
def test_pages_that_outlive_their_block_are_caught(case, monkeypatch):
    monkeypatch.setattr(BlockPool, "_evict", evict_no_pages)
    with pytest.raises(AssertionError):
        # Few runs evict a block of cached pages and then look for them. The first of these does.
        for seed in range(10, 30):
            simulate(case, seed, monkeypatch)
