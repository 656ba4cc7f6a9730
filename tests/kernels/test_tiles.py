"""Every tile that a matmul can take gives the same bits, in every format."""

import pytest
import torch

from prong.kernels import linear as linear_module
from prong.kernels.cards import card
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix
from prong.kernels.operands import operands
from prong.kernels.tables import TOKEN
from prong.kernels.tiles import possible_tiles
from tests.kernels.test_layers import noise, table_of
from tests.kernels.test_quantised_products import random_matrix, rounded_to_fp8, staging_for
from tests.support.gpu import ON_CARD, slow

# Past the edge of the largest tile each way, and deeper than the longest pipeline.
COUNT, WIDTH, DEPTH = (1100, 600, 4224) if ON_CARD else (130, 272, 1408)
# The kind of matrix, the columns that share a scale, and whether FP8 inputs are asked for.
FORMATS = {
    "plain": ("plain", 0, False),
    "fp8": ("fp8", 128, True),
    "fp8_weights": ("fp8", 128, False),
    "int4": ("int4", 128, False),
    "int4_fine": ("int4", 32, False),
    "nvfp4": ("nvfp4", 16, False),
}


@pytest.mark.parametrize("gated", [False, slow(True)])
@pytest.mark.parametrize(
    "name", ["plain", "fp8", slow("fp8_weights"), "int4", slow("int4_fine"), slow("nvfp4")]
)
def test_every_tile_gives_the_same_bits(gpu, monkeypatch, name, gated):
    (kind, group, rounds), height = FORMATS[name], WIDTH * (1 + gated)
    x, table = noise(COUNT, DEPTH, dtype=torch.bfloat16, device=gpu), table_of(TOKEN, COUNT, gpu)
    if kind == "plain":
        weights = noise(height, DEPTH, dtype=x.dtype, device=gpu) / 16
        matrix = Matrix(weights)
    else:
        matrix, weights = random_matrix(kind, DEPTH, group, False, height, x.dtype, gpu)
    staging = staging_for(x) if rounds else None
    _, form = operands(x, matrix, table, staging)
    tiles = possible_tiles(card(), form, gated, card().shared_memory)
    assert len(tiles) > (8 if form == "plain" else 3)

    # Results in float32 keep every bit of the sums.
    products = {tile: torch.full((COUNT, WIDTH), torch.nan, device=gpu) for tile in tiles}
    for tile, product in products.items():
        monkeypatch.setattr(linear_module, "choose_tile", lambda *_, tile=tile: tile)
        linear(product, x, matrix, None, table, gated, staging=staging)
    assert [tile for tile, other in products.items() if not torch.equal(other, product)] == []

    exact = (rounded_to_fp8(x) if form == "fp8" else x.double()) @ weights.double().T
    if gated:
        exact = torch.nn.functional.silu(exact[:, :WIDTH]) * exact[:, WIDTH:]
    assert (product - exact).norm() < (2e-3 if form == "fp8" else 1e-4) * exact.norm()
