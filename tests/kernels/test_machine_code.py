"""The machine code that ptxas makes of the benchmark shapes' kernels, with the image's Triton."""

import re
from types import SimpleNamespace

import pytest
import torch

from benchmarks.counts.machine_code import recorded
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_config
from builder.dry_gpu import dry_runner
from prong.engine.config import EngineConfig
from prong.engine.models.config.description import read_description
from prong.kernels.cards import card
from prong.kernels.linear import linear
from prong.kernels.tables import TOKEN
from tests.kernels.test_layers import table_of
from tests.kernels.test_quantised_products import random_matrix
from tests.support.gpu import slow

pytestmark = [pytest.mark.gpu, pytest.mark.virtual]

# For heads of 128, by target: the instructions of an unmasked loop over contiguous keys in a tile
# of 64 queries, and the factor by which paging may lengthen it.
UNPAGED = {80: (708, 1.15), 86: (714, 1.1), 89: (714, 1.1), 90: (369, 1.1), 120: (724, 1.15)}
QUICK = "qwen3-8b"


def launches_of(shape, folder):
    write_config(SHAPES[shape], folder)
    with recorded() as launches:
        dry_runner(read_description(folder), EngineConfig("")).load_kernels()
    return launches


def is_wide_attention(launch):
    """For forks, drafts and prompts. It keeps a few values on the stack, outside its loops."""
    return launch.kernel.name == "_attend" and launch.constants["ROWS"] > 16


def spills_in_a_loop(launch):
    spills = launch.code.spills_by_loop
    # With the warp-wide instruction, the loop over forks' own keys is a few registers short.
    if is_wide_attention(launch) and card().capability != 90 and launch.constants["FORKS"]:
        return any(spills[:-1]) or spills[-1] > 8
    return any(spills)


@pytest.mark.parametrize("shape", [QUICK, *map(slow, sorted(SHAPES.keys() - {QUICK, "tiny"}))])
def test_nothing_spills_waits_for_each_product_or_leaves_a_thin_wave(shape, tmp_path):
    launches = launches_of(shape, tmp_path)
    assert len(launches) > 100
    found = {
        (fault, launch.name)
        for launch in launches
        for fault, is_there in {
            "spills": launch.is_for_decoding
            and launch.code.stack_bytes > 96 * is_wide_attention(launch),
            "spills in a loop": spills_in_a_loop(launch),
            "serialised": launch.is_serialised,
            f"a thin wave at {launch.rows} rows": launch.has_a_thin_wave,
        }.items()
        if is_there
    }
    assert not found, sorted(found)


def test_paging_adds_little_to_the_unmasked_loop(tmp_path):
    loops = {
        launch.constants["ROWS"]: len(launch.code.loops("MMA")[0])
        for launch in launches_of(QUICK, tmp_path)
        if launch.kernel.name == "_attend"
    }
    unpaged, factor = UNPAGED[card().capability]
    assert loops.keys() == {16, 64, 128} and max(loops.values()) <= factor * unpaged, loops


def test_a_head_in_nvfp4_is_decoded_in_registers_and_nearly_as_cheaply_as_int4(gpu):
    def product(kind, group):
        matrix, _ = random_matrix(
            kind, 256, group, False, 64 * card().multiprocessors, x.dtype, gpu
        )
        logits = torch.empty(len(x), matrix.out_features, device=gpu)
        with recorded() as launches:
            linear(logits, x, matrix, None, table_of(TOKEN, 0, gpu))
        return launches[0], launches[0].code.loops("MMA")[0]

    x = torch.zeros(32, 256, dtype=torch.bfloat16, device=gpu)
    (launch, loop), (other, int4_loop) = product("nvfp4", 16), product("int4", 128)
    assert not launch.is_serialised and not re.search(r"\b(STS|LDG)\b", "\n".join(loop))
    assert len(loop) / launch.constants["DEPTH"] < 1.2 * len(int4_loop) / other.constants["DEPTH"]


def test_a_product_that_nothing_waits_for_is_seen_as_serialised(tmp_path):
    launch = next(each for each in launches_of(QUICK, tmp_path) if each.kernel.name == "_linear")
    ptx = launch.kernel.asm["ptx"]
    planted = SimpleNamespace(asm={"ptx": re.sub(r"wgmma\.wait_group.*", "", ptx)})
    assert launch._replace(kernel=planted).is_serialised == ("wgmma" in ptx)
