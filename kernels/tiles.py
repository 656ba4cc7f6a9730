"""Chooses a matmul's tile from its shape. The choice changes its speed and never its bits.

A table of the tiles that were measured to be faster comes first, and rules choose the rest.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# `python -m benchmarks.card` writes it.
TABLE = Path(__file__).with_name("tiles.json")


class Tile(NamedTuple):
    """How a matmul is cut into programs, and how each program is compiled."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    # The weights are the left operand, so that a few rows can still use the 64-row instruction.
    swapped: bool = False
    stages: int = 3


class Problem(NamedTuple):
    """What a tile is chosen for, with 16-bit inputs."""

    capability: int
    form: str
    gated: bool
    rows: int
    columns: int
    shared_memory: int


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
_MOST_QUANTISED_STAGES = 6


def read_table(text: str) -> dict[Problem, Tile]:
    return {
        Problem(int(capability), **entry["problem"]): Tile(**entry["tile"])
        for capability, entries in json.loads(text).items()
        for entry in entries
    }


def table_text(table: Mapping[Problem, Tile]) -> str:
    """JSON by compute capability, with a line for each entry."""
    cards: dict[int, list[str]] = {}
    for problem, tile in sorted(table.items()):
        fields = problem._asdict()
        lines = cards.setdefault(fields.pop("capability"), [])
        lines.append(json.dumps({"problem": fields, "tile": tile._asdict()}))
    blocks = (f'"{card}": [\n' + ",\n".join(lines) + "\n]" for card, lines in cards.items())
    return "{" + ",\n".join(blocks) + "}\n"


@functools.cache
def measured_tiles() -> dict[Problem, Tile]:
    return read_table(TABLE.read_text())


def _fitted(tile: Tile, gated: bool, shared_memory: int) -> Tile:
    """The tile with as many stages as shared memory holds. A gated one reads two weight tiles."""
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
    rows: int,
    columns: int,
    itemsize: int,
    gated: bool,
    capability: int,
    shared_memory: int,
    form: str = "plain",
) -> Tile:
    """A matmul's tile: the measured one if the table has it, or else the rule's."""
    if itemsize == 4:
        return _FLOAT32[rows > 32] if form == "plain" else Tile(16, 16, 128, stages=1)
    problem = Problem(capability, form, gated, rows, columns, shared_memory)
    return measured_tiles().get(problem) or tile_by_rule(problem)


def tile_by_rule(problem: Problem) -> Tile:
    capability, form, gated, rows, columns, shared_memory = problem
    ladder = _ladder(rows, gated, capability, shared_memory, form)
    for tile in ladder:
        if -(-rows // tile.rows) * -(-columns // tile.columns) >= _ENOUGH_PROGRAMS:
            return tile
    return ladder[-1]


def possible_tiles(
    gated: bool, capability: int, shared_memory: int, form: str = "plain"
) -> list[Tile]:
    """Every tile that `choose_tile` can give for 16-bit inputs of any shape, the table's too."""
    ladders = (_ladder(rows, gated, capability, shared_memory, form) for rows in _LADDERS)
    measured = (
        tile
        for problem, tile in measured_tiles().items()
        if problem == Problem(capability, form, gated, problem.rows, problem.columns, shared_memory)
    )
    return sorted({*measured}.union(*ladders))


def _ladder(rows: int, gated: bool, capability: int, shared_memory: int, form: str) -> list[Tile]:
    if form == "plain":
        return _plain_tiles(rows, gated, capability, shared_memory)
    return _quantised_tiles(rows, gated, capability, shared_memory, form)


def _quantised_tiles(
    rows: int, gated: bool, capability: int, shared_memory: int, form: str
) -> list[Tile]:
    """The weights are the left operand, which alone may come from registers on Hopper."""
    warp_wide = capability // 10 not in (9, 10)
    sides = 1 + gated
    if rows <= 32:
        rows = 16 if rows <= 16 else 32
        ladder = [Tile(rows, 64, 256, swapped=True)]
        # In FP8, the warp-wide instruction rounds differently from the 64-row one.
        if warp_wide or (capability == 90 and "fp8" not in form):
            ladder.append(Tile(16, 32, 256))
    else:
        ladder = [Tile(64, 64, 128, swapped=True), Tile(32, 64, 256, swapped=True)]
        # On sm_100, the larger tile's unpacked weights and its sums overflow tensor memory.
        if rows > 64 and (capability // 10 != 10 or form == "fp8"):
            # Each warp takes 16 columns, or two would unpack the same weights.
            roomy = capability == 90 or not (gated or form == "fp8_weights")
            ladder.insert(0, Tile(128 if roomy else 64, 128, 128, warps=8, swapped=True))

    def fitted(tile: Tile) -> Tile:
        input_bytes, weight_bytes = 1 if form == "fp8" else 2, 1.05 if "fp8" in form else 0.65
        stage_bytes = tile.depth * (tile.rows * input_bytes + tile.columns * sides * weight_bytes)
        # Two small programs share a multiprocessor, so that one multiplies while the other waits.
        stages = int(shared_memory * tile.warps / 8 / stage_bytes)
        if stages < 4 and tile.depth > 128:
            return fitted(tile._replace(depth=128))
        return tile._replace(stages=max(3, min(stages, _MOST_QUANTISED_STAGES)))

    return [fitted(tile) for tile in ladder]


def _plain_tiles(rows: int, gated: bool, capability: int, shared_memory: int) -> list[Tile]:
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
    return [_fitted(tile, gated, shared_memory) for tile in ladder]
