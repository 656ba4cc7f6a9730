"""What the image build compiles is what a worker launches, and losing any of it costs only time.

Each part runs in a process of its own, since a dry GPU takes Triton's driver for good.
"""

import json
import os
import shutil

import pytest
import torch

from prong.kernels.cards import SHARED_MEMORY
from tests.engine.fallback.tiny_models import save_random, tiny_config
from tests.support.checkpoints import SHAPE, quantise_model
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.worker import python
from tests.virtual_gpu import TARGETS

KEYS_IN_A_RANDOM_ORDER = """
import random, sys, triton, prong.engine.engine
from prong.kernels.compile_cache import use_checked_cache

use_checked_cache()
modules = [module for name, module in sys.modules.items() if name.startswith("prong.kernels.")]
kernels = [each for m in modules for each in vars(m).values() if type(each) is triton.JITFunction]
random.Random(sys.argv[1]).shuffle(kernels)
print(*sorted({f"{each.__name__}:{each.cache_key}" for each in kernels}))
"""
PARSES_IN_THREADS = """
import gc, time
from concurrent.futures import ThreadPoolExecutor
from builder.precompile import _parse_one_at_a_time
from prong.kernels.attention import _attend

def parse(depth):
    return parse(depth - 1) if depth else _attend.parse().body[0].name

_parse_one_at_a_time()
# A collection in the middle of a parse hands over to another thread.
gc.freeze()
gc.set_threshold(100)
gc.callbacks.append(lambda *_: time.sleep(1e-4))
with ThreadPoolExecutor(4) as pool:
    print(*set(pool.map(parse, range(20))))
"""
WATCHED_JOB = """
import json, sys, triton
from prong.worker.local import run_local

compiled, gcc, knobs = [], [], triton.knobs.compilation
knobs.listener = lambda src, cache_hit, **_: cache_hit or compiled.append(src.name)
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and gcc.append(str(args[1])))
assert run_local('{"input": {"prompt": "Hello", "max_tokens": 3, "top_p": 0.9, "seed": 1}}') == 0
print(json.dumps([sorted(compiled), sum("__triton_launcher" in each for each in gcc)]))
"""


def this_target():
    return "{}{}".format(*torch.cuda.get_device_capability())


def test_a_kernels_key_does_not_depend_on_what_was_launched_before():
    one, other = (python("-c", KEYS_IN_A_RANDOM_ORDER, seed).split() for seed in (1, 2))
    assert one == other and len(one) > 50


def test_threads_can_parse_kernels_at_once():
    assert python("-c", PARSES_IN_THREADS).split() == ["_attend"]


@pytest.mark.gpu
def test_the_default_build_covers_well_known_models():
    assert python("-m", "tests.builder.variants", this_target()) == ""


@pytest.mark.gpu
@pytest.mark.virtual
@pytest.mark.slow
@pytest.mark.parametrize("target", sorted(SHARED_MEMORY.keys() - set(TARGETS)))
def test_a_target_that_the_virtual_gpu_lacks_compiles_with_one_order_of_sums(target):
    assert python("-m", "tests.builder.layouts", target) == ""
    assert python("-m", "tests.builder.variants", target) == ""


@pytest.mark.gpu
@pytest.mark.slow
def test_a_worker_launches_what_was_built_and_mends_what_is_damaged(tiny, tmp_path):
    built, moved, hybrid, other = (
        tmp_path / each for each in ("built", "moved", "hybrid", "other")
    )
    wide = SHAPE | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    quantise_model(write_tiny_model(hybrid, **FAMILIES["qwen3_5_moe"] | wide), "fp8_tensor")
    save_random(other, tiny_config("olmo2"))
    small = {"MAX_NUM_SEQS": 16, "MAX_NUM_BATCHED_TOKENS": 16, "KV_CACHE_TOKENS": 256}
    arguments = ("-m", "builder.precompile", hybrid, tiny, other, "--targets", this_target())
    python(*arguments, TRITON_CACHE_DIR=built, **small)
    shutil.move(built, moved)

    def start(model):
        lines = python("-c", WATCHED_JOB, MODEL_NAME=model, TRITON_CACHE_DIR=moved, **small)
        answer, work = map(json.loads, lines.splitlines())
        return answer, work

    answers, work = zip(*map(start, (tiny, hybrid, other)), strict=True)
    assert work == ([[], 0],) * 3

    for pattern in ("_gumbel_sample.cubin", "_embed.json", "__triton_launcher*.so"):
        for path in moved.glob(f"*/{pattern}"):
            os.truncate(path, path.stat().st_size // 2)
    answer, (compiled, launchers) = start(tiny)
    assert (answer, compiled) == (answers[0], ["_embed", "_gumbel_sample"])
    assert bool(launchers) == any(moved.glob("*/__triton_launcher*.so"))
