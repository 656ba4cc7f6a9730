"""Chooses a matmul's tile from its shape. The choice changes its speed and never its bits."""

import functools
from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int = 4
    # The weights are the left operand, so that a few rows can still use the 64-row instruction.
    swapped: bool = False
    stages: int = 3


_NARROW = [Tile(64, 64, 128), Tile(64, 32, 256), Tile(64, 16, 256)]
# For batches of up to that many rows: tiles from the most efficient to the most numerous.
_LADDERS = {
    16: [Tile(16, 64, 256, swapped=True), Tile(16, 32, 256), Tile(16, 16, 256, warps=2)],
    32: [Tile(32, 64, 128, swapped=True), Tile(32, 32, 256), Tile(32, 16, 256, warps=2)],
    64: [Tile(64, 128, 64), *_NARROW],
    2**31: [Tile(128, 256, 64, warps=8), Tile(128, 128, 64), Tile(128, 64, 128), *_NARROW],
}
_FLOAT32 = [Tile(16, 32, 32), Tile(64, 64, 32)]
# Fewer programs than this leave a large card's multiprocessors idle.
_ENOUGH_PROGRAMS = 96
_MOST_STAGES = 5


def _fitted(tile: Tile, gated: bool, shared_memory: int) -> Tile:
    """A gated matmul reads two weight tiles a step; the pipeline takes what memory is left."""
    if gated and tile.columns >= 128:
        tile = tile._replace(columns=tile.columns // 2)
    elif gated:
        tile = tile._replace(depth=max(64, tile.depth // 2))
    while True:
        stage_bytes = 2 * tile.depth * (tile.rows + tile.columns * (1 + gated))
        stages = min(_MOST_STAGES, (shared_memory - 2048) // stage_bytes)
        if stages >= 3:
            return tile._replace(stages=stages)
        tile = tile._replace(depth=tile.depth // 2)


@functools.cache
def choose_tile(
    rows: int, columns: int, itemsize: int, gated: bool, capability: int, shared_memory: int
) -> Tile:
    if itemsize == 4:
        return _FLOAT32[rows > 32]
    ladder = next(tiles for most, tiles in _LADDERS.items() if rows <= most)
    if capability // 10 == 10:
        # Smaller tiles take another tensor-core instruction there, whose rounding is not known
        # to be the same.
        ladder = [tile for tile in ladder if tile.swapped or tile.rows >= 64]
    elif capability != 90:
        # With the warp-wide instruction, operands pass through registers, and these would spill.
        ladder = [
            tile._replace(warps=8) if tile.rows * tile.columns > 8192 else tile
            for tile in ladder
            if tile.columns < 256
        ]
    fitted = [_fitted(tile, gated, shared_memory) for tile in ladder]
    for tile in fitted:
        if -(-rows // tile.rows) * -(-columns // tile.columns) >= _ENOUGH_PROGRAMS:
            return tile
    return fitted[-1]
