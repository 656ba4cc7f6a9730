"""How a card's memory is divided, and that the division holds."""

import json
import random
from dataclasses import replace

import pytest
import torch

from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.execution.budget import usable_on_gpu
from prong.engine.execution.cache_layout import allocate_cache, least_pool
from prong.engine.execution.capacity import Capacity
from prong.engine.memory_plan import plan_memory
from prong.engine.model_parts import ModelParts
from prong.engine.models.config.description import read_description
from prong.engine.models.network import needs_of
from prong.plan import card_bytes
from tests.engine.models.published import PUBLISHED
from tests.support.cards import CASES, write_card_model
from tests.support.host_scheduler import HostScheduler
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.worker import python

CONFIGS = {name: case.config for name, case in CASES.items()} | {
    "gemma-3-27b": PUBLISHED["gemma-3-27b"],
    "Mistral-7B": {"model_type": "mistral", "max_position_embeddings": 32_768},
    "Llama-7B": {"model_type": "llama", "max_position_embeddings": 32_768},
}


def plan_for(folder, name, gpu, **settings):
    config = EngineConfig("", **{key.lower(): value for key, value in settings.items()})
    model = read_description(write_card_model(folder, CONFIGS[name]), config)
    usable = usable_on_gpu(config, card_bytes(gpu), card_bytes(gpu))
    return plan_memory(ModelParts(config, model), torch.bfloat16, False, usable), usable


def most_at_once(capacity, jobs, tokens):
    scheduler = HostScheduler(capacity)
    for job in range(jobs):
        scheduler.submit([job] * (tokens - 64), 64)
    return scheduler.drain()


@pytest.mark.parametrize("name", CASES)
def test_popular_models_fit_their_cards(tmp_path, name):
    _, gpu, settings, jobs, tokens = CASES[name]
    capacity = plan_for(tmp_path, name, gpu, **settings)[0].capacity
    assert capacity.context >= tokens and capacity.jobs_at_once(tokens) >= jobs
    assert most_at_once(capacity, jobs, tokens) == jobs


@pytest.mark.gpu
@pytest.mark.virtual
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in CASES])
def test_their_plans_hold_in_torchs_allocator(tmp_path, tiny, name):
    config, gpu, settings, jobs, tokens = CASES[name]
    plan, _ = plan_for(tmp_path, name, gpu, **settings)
    mib, folder = card_bytes(gpu) >> 20, write_card_model(tmp_path, config, tiny)
    command = ("-m", "tests.support.cards", jobs, tokens)
    found = json.loads(python(*command, MODEL_NAME=folder, VGPU_MIB=mib, **settings))
    assert (found["outputs"], found["most_running"], found["preemptions"]) == ([40] * jobs, jobs, 0)
    assert found["context"] == plan.capacity.context
    assert found["allocated"] == pytest.approx(sum(plan.parts.values()), rel=0.01)
    share = settings.get("GPU_MEMORY_UTILIZATION", EngineConfig.gpu_memory_utilization)
    assert found["reserved"] <= share * (mib << 20)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_plan_fills_its_room_and_runs_the_jobs_that_it_states(tmp_path, name):
    rng = random.Random(name)
    gpu = "80" if name.startswith("gemma") else "24"
    plan, usable = plan_for(tmp_path, name, gpu, kv_cache_dtype=rng.choice(["auto", "fp8"]))
    capacity, tokens = plan.capacity, rng.choice([1000, 1500])
    assert 0.99 * usable < sum(plan.parts.values()) <= usable
    stated = capacity.jobs_at_once(tokens)
    assert stated <= most_at_once(capacity, stated + 5, tokens) <= 1.1 * stated + 2
    assert most_at_once(capacity, 1, capacity.context) <= capacity.jobs_at_once(capacity.context)


def test_a_large_card_keeps_the_largest_steps(tmp_path):
    capacity = plan_for(tmp_path, "Llama-7B", "80")[0].capacity
    assert capacity == Capacity(capacity.pages, 1280, 32_768, 8192)


def test_buffers_give_way_to_the_context_that_a_refusal_offers(tmp_path):
    usual = plan_for(tmp_path, "Qwen3-32B-AWQ", "24")[0].capacity
    with pytest.raises(StartupError, match="KV_CACHE_DTYPE=fp8") as refusal:
        plan_for(tmp_path, "Qwen3-32B-AWQ", "24", max_model_len=40_960)
    (offered,) = (int(word) for word in str(refusal.value).split() if word.isdigit())
    tight = plan_for(tmp_path, "Qwen3-32B-AWQ", "24", max_model_len=offered)[0].capacity
    assert tight.context == offered > usual.context and tight.tokens < usual.tokens
    with pytest.raises(StartupError, match="fewer than MAX_MODEL_LEN"):
        plan_for(tmp_path, "Qwen3-32B-AWQ", "24", max_model_len=offered + 1)


@pytest.mark.parametrize("name", ["Llama-7B", "Qwen3.6-27B-W4A16", "gemma-4-31B"])
def test_sizes_that_the_operator_sets_are_kept(tmp_path, name):
    sizes = {"max_num_batched_tokens": 16_000, "max_num_seqs": 3, "kv_cache_tokens": 4096}
    capacity = plan_for(tmp_path, name, "80", **sizes)[0].capacity
    assert (capacity.prefill_tokens, capacity.rows, capacity.context) == (16_000, 3, 4080)
    assert capacity.jobs_at_once(1024) == 3
    with pytest.raises(StartupError, match="raise KV_CACHE_TOKENS"):
        plan_for(tmp_path, name, "80", max_model_len=5000, **sizes)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gpt_oss", "mistral", "qwen3_5"])
def test_pages_and_blocks_keep_what_is_written_to_them(tmp_path, family, cache_dtype):
    folder = write_tiny_model(tmp_path, **FAMILIES[family])
    model = read_description(folder, EngineConfig("", kv_cache_dtype=cache_dtype))
    capacity = least_pool(model, torch.bfloat16, Capacity(0, 1, 500, 16))
    capacity = replace(capacity, pages=4 * capacity.block_pages)
    cache = allocate_cache(model, capacity, torch.bfloat16, torch.device("cpu"))
    layers, places = needs_of(model, torch.bfloat16).cached_layers, []

    def note(slides, place, first, count):
        keys, values, scales, _ = cache.layer(slides, place)
        tensors = (keys, values, *(() if scales is None else scales))
        places.extend(tensor[first : first + count] for tensor in tensors)

    slots = 16 * capacity.block_pages
    for pages, whole in ((0, 1), (3, 2)):
        for place in range(layers["full"]):
            note(False, place, pages * slots, slots)
        for place in range(layers["window"]):
            note(True, place, whole * cache.window_stride, 16)
        for place in range(layers["recurrent"]):
            places += [tensor[whole] for tensor in cache.recurrent.layer(place)]
    for number, place in enumerate(places):
        place.view(torch.uint8).fill_(number)
    assert all(each.view(torch.uint8).unique().tolist() == [at] for at, each in enumerate(places))
