"""Products with LoRA adapters, against float64, and their bits."""

import random

import pytest
import torch

from benchmarks.counts.machine_code import recorded
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_config
from builder.dry_gpu import dry_runner
from prong.engine.config import EngineConfig
from prong.engine.models.config.description import read_description
from prong.kernels import linear as linear_module
from prong.kernels import lora as lora_module
from prong.kernels.cards import card
from prong.kernels.linear import linear
from prong.kernels.lora import Lora, lora_table, scratch_floats, shrink, table_words
from prong.kernels.matrix import Matrix
from prong.kernels.operands import operands
from prong.kernels.tables import TOKEN
from prong.kernels.tiles import possible_tiles
from tests.kernels.test_layers import DTYPES, UNTOUCHED, noise, table_of
from tests.kernels.test_quantised_products import random_matrix, staging_for
from tests.support.gpu import slow

# Of the adapter in each slot.
BLOCKS = (1, 3, 1, 2)
# Two segments and a part of one.
DEPTH = 2176


class Case:
    """A matrix with parts of these heights, and an adapter in each slot. The rest is NaN."""

    def __init__(self, heights, device, dtype=torch.bfloat16, kind="plain", depth=DEPTH):
        self.heights, height, lines = heights, sum(heights), 16 * len(heights)
        options = {"dtype": dtype, "device": device}
        self.weights = noise(height, depth, **options) / 32
        self.matrix = Matrix(self.weights)
        if kind != "plain":
            self.matrix, self.weights = random_matrix(
                kind, depth, 128, kind == "int4", height, dtype, device
            )
        self.memory = noise(len(BLOCKS), max(BLOCKS), lines * depth + height * 16, **options) / 32
        self.memory[..., lines * depth :] *= 4
        for slot, blocks in enumerate(BLOCKS):
            self.memory[slot, blocks:] = torch.nan

    def factors(self, memory):
        a, b = memory.tensor_split([memory.shape[2] - 16 * sum(self.heights)], 2)
        return a.unflatten(2, (16 * len(self.heights), -1)), b.unflatten(2, (-1, 16))

    def product(self, x, slots, bucket, gated=False, of=torch.float32, order=range(4), **options):
        """`slots` has each token's, or -1; or is None. `order` moves the adapters."""
        padded = torch.cat([x, x.new_full((bucket - len(x), x.shape[1]), torch.nan)])
        out = x.new_full((bucket, sum(self.heights) // (1 + gated)), UNTOUCHED, dtype=of)
        lora = None
        if slots is not None:
            order = list(order)
            runs = [(range(at, at + 1), order.index(s)) for at, s in enumerate(slots) if s >= 0]
            table = torch.from_numpy(lora_table(runs, [BLOCKS[slot] for slot in order]))
            assert len(table) <= table_words(bucket, len(BLOCKS))
            floats = scratch_floats(bucket, x.shape[1], len(self.heights), max(BLOCKS))
            scratch = torch.full((floats,), torch.nan, device=x.device)
            lora = Lora(
                *self.factors(self.memory[order]), self.heights, table.to(x.device), scratch
            )
            shrink(padded, lora)
        tokens = table_of(TOKEN, len(x), x.device)
        staging = staging_for(padded)
        linear(out, padded, self.matrix, None, tokens, gated, staging=staging, lora=lora, **options)
        assert (out[len(x) :] == UNTOUCHED).all()
        return out[: len(x)].cpu()

    def gains(self, x, slots):
        a, b = self.factors(self.memory.cpu().double())
        gains = torch.zeros(len(x), sum(self.heights), dtype=torch.float64)
        for row, slot, gain in zip(x.cpu().double(), slots, gains, strict=True):
            for block in range(BLOCKS[slot] if slot >= 0 else 0):
                parts = zip(
                    a[slot, block].split(16), b[slot, block].split(self.heights), strict=True
                )
                gain += torch.cat([own_b @ (own_a @ row) for own_a, own_b in parts])
        return gains


def random_slots(count):
    return [1, -1, *random.Random(count).choices(range(-1, len(BLOCKS)), k=count)][:count]


def assert_rows_close(found, exact, tolerance):
    assert ((found - exact).norm(dim=1) < tolerance * exact.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heights", "kind", "count", "bucket"),
    [
        ((40, 6, 24), "residual", 11, 16),
        ((24, 24), "gated", 7, 16),
        slow((48,), "gated", 19, 32),
        slow((70,), "plain", 1, 16),
        slow((3, 3), "plain", 131, 256),
    ],
)
def test_each_token_gains_its_own_adapters_product(device, dtype, heights, kind, count, bucket):
    case, slots = Case(heights, device, dtype), random_slots(count)
    x = noise(count, DEPTH, dtype=dtype, device=device)
    options = {"residual": True, "gain": 4.0} if kind == "residual" else {}
    found = case.product(x, slots, bucket, kind == "gated", dtype, **options)
    exact = x.cpu().double() @ case.weights.cpu().double().T + case.gains(x, slots)
    if kind == "gated":
        gate, up = exact.chunk(2, 1)
        exact = torch.nn.functional.silu(gate) * up
    exact = 4 * exact + UNTOUCHED if options else exact
    assert_rows_close(found, exact, max(2 * torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize("kind", ["fp8", slow("int4")])
def test_an_adapter_takes_the_inputs_neither_rounded_nor_reordered(gpu, kind):
    case, slots = Case((32, 16), gpu, kind=kind, depth=256), random_slots(9)
    x = noise(9, 256, dtype=torch.bfloat16, device=gpu)
    gains, has = case.product(x, slots, 16) - case.product(x, None, 16), torch.tensor(slots) >= 0
    assert_rows_close(gains[has], case.gains(x, slots)[has], 5e-3)
    assert not gains[~has].any()


def test_a_tokens_bits_depend_on_neither_its_step_nor_its_slot(gpu, monkeypatch):
    case, slots = Case((40, 6, 24), gpu), [0, -1, 3, 1, 2, -1, 0]
    x = noise(len(slots), DEPTH, dtype=torch.bfloat16, device=gpu)
    mixed = case.product(x, slots, 16)
    assert torch.equal(case.product(x, None, 16)[1::4], mixed[1::4])
    for at in (0, 2):
        assert torch.equal(case.product(x[at : at + 1], slots[at : at + 1], 16)[0], mixed[at])
    assert torch.equal(case.product(x.flip(0), slots[::-1], 16, order=[2, 0, 3, 1]).flip(0), mixed)
    # As in a long prompt, one program now folds the segments.
    monkeypatch.setattr(lora_module, "_MOST_SPLIT_ROWS", 8)
    assert torch.equal(case.product(x, slots, 16), mixed)


@pytest.mark.slow
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", ["plain", "fp8", "int4"])
def test_every_tile_gives_the_same_bits(gpu, monkeypatch, kind, gated):
    case = Case((136, 136) if gated else (200, 24, 48), gpu, kind=kind, depth=1152)
    x, slots = noise(130, 1152, dtype=torch.bfloat16, device=gpu), random_slots(50) + [3] * 70
    slots += [-1] * 10
    _, form = operands(x, case.matrix, table_of(TOKEN, 0, gpu), staging_for(x))
    without, products = case.product(x, None, 130, gated), {}
    for tile in possible_tiles(card(), form, gated, card().shared_memory):
        monkeypatch.setattr(linear_module, "choose_tile", lambda *_, tile=tile: tile)
        products[tile] = product = case.product(x, slots, 130, gated)
    assert [tile for tile, other in products.items() if not torch.equal(other, product)] == []
    assert (product == without).all(1).tolist() == [slot < 0 for slot in slots]


@pytest.mark.slow
@pytest.mark.virtual
@pytest.mark.parametrize("shape", ["qwen3-8b", "qwen3-8b-int4"])
def test_nothing_spills_in_a_loop_or_waits_for_each_product(gpu, tmp_path, shape):
    write_config(SHAPES[shape], tmp_path)
    with recorded() as launches:
        dry_runner(read_description(tmp_path), EngineConfig(""), lora=True).load_kernels()
    own = [each for each in launches if each.kernel.name in ("_shrink", "_linear")]
    assert "_shrink" in {each.kernel.name for each in own}
    assert {
        each.name for each in own if each.is_serialised or any(each.code.spills_by_loop)
    } == set()
    assert {each.name for each in own if each.has_a_thin_wave} == set()
