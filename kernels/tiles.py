"""Chooses a matmul's tile from its shape. The choice changes its speed and never its bits.

A table of the tiles that were measured to be faster comes first, and rules choose the rest.
"""

import functools
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .cards import Card, rounds_by_tile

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

    card: Card
    form: str
    gated: bool
    rows: int
    columns: int
    # The most that one program may have.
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
# A tile must give programs to this share of the multiprocessors.
_BUSY_SHARE = 0.72
# What a multiprocessor sets aside for each program, and has beyond one program's most.
_RESERVED_BYTES = 1024
# What a thread has besides its sums and their like, roughly.
_THREAD_REGISTERS = 80
_MOST_STAGES = 5
_MOST_QUANTISED_STAGES = 6


def read_table(text: str) -> dict[Problem, Tile]:
    return {
        Problem(Card.named(name), **entry["problem"]): Tile(**entry["tile"])
        for name, entries in json.loads(text).items()
        for entry in entries
    }


def table_text(table: Mapping[Problem, Tile]) -> str:
    """JSON by card, with a line for each entry."""
    cards: dict[str, list[str]] = {}
    for problem, tile in sorted(table.items()):
        fields = problem._asdict()
        lines = cards.setdefault(fields.pop("card").name, [])
        lines.append(json.dumps({"problem": fields, "tile": tile._asdict()}))
    blocks = (f'"{card}": [\n' + ",\n".join(lines) + "\n]" for card, lines in cards.items())
    return "{" + ",\n".join(blocks) + "}\n"


@functools.cache
def measured_tiles() -> dict[Problem, Tile]:
    return read_table(TABLE.read_text())


@functools.cache
def choose_tile(problem: Problem, itemsize: int = 2) -> Tile:
    """A matmul's tile: the measured one if the table has it, or else the rule's."""
    if itemsize == 4:
        is_plain = problem.form == "plain"
        return _FLOAT32[problem.rows > 32] if is_plain else Tile(16, 16, 128, stages=1)
    return measured_tiles().get(problem) or tile_by_rule(problem)


def tile_by_rule(problem: Problem) -> Tile:
    """The most efficient tile that keeps the card busy and leaves no thin second wave."""
    card, form, gated, rows, columns, _ = problem

    def programs(tile: Tile) -> int:
        return -(-rows // tile.rows) * -(-columns // tile.columns)

    def waves(tile: Tile) -> float:
        return programs(tile) / places(tile, card, form, gated)

    ladder = _ladder(problem)
    busy = [tile for tile in ladder if programs(tile) >= _BUSY_SHARE * card.multiprocessors]
    options = _with_lighter(busy or ladder[-1:], problem)
    if form == "nvfp4" and rows == 64:
        # With its scales, one program fewer may fit a multiprocessor, in every taller tile.
        options.append(_ladder(problem._replace(rows=16))[0])
    # A thin one is under half full.
    return next((tile for tile in options if not 1 < waves(tile) < 1.5), options[0])


def possible_tiles(card: Card, form: str, gated: bool, shared_memory: int) -> list[Tile]:
    """Every tile that `choose_tile` can give for 16-bit inputs of any shape, the table's too."""
    problems = [Problem(card, form, gated, rows, 0, shared_memory) for rows in _LADDERS]
    measured = (
        tile
        for problem, tile in measured_tiles().items()
        if problem._replace(rows=problems[0].rows, columns=0) == problems[0]
    )
    return sorted({*measured}.union(*(_with_lighter(_ladder(each), each) for each in problems)))


def stage_bytes(tile: Tile, form: str, gated: bool) -> int:
    """The shared memory of one stage of a program's pipeline, roughly."""
    input_bytes = 1 if form == "fp8" else 2
    # With their scales, which are four bytes for each run in the other forms.
    weight_bytes = {"plain": 2, "int4_fine": 1 / 2 + 4 / 32, "nvfp4": 1 / 2 + 1 / 16}.get(form)
    weight_bytes = weight_bytes or (1 if "fp8" in form else 1 / 2) + 4 / 128
    return int(tile.depth * (tile.rows * input_bytes + tile.columns * (1 + gated) * weight_bytes))


@functools.cache
def places(tile: Tile, card: Card, form: str, gated: bool) -> int:
    """The programs that the card can hold at once, by their shared memory and their sums."""
    # The 64-row instruction reads a stage while the others are filled.
    is_wide = (
        card.capability // 10 in (9, 10) and (tile.columns if tile.swapped else tile.rows) >= 64
    )
    memory = stage_bytes(tile, form, gated) * max(tile.stages - (not is_wide), 1)
    by_memory = (card.shared_memory + _RESERVED_BYTES) // (memory + _RESERVED_BYTES)
    sums = tile.rows * tile.columns * (1 + gated)
    by_registers = 2**16 // (2 * sums + _THREAD_REGISTERS * 32 * tile.warps)
    return card.multiprocessors * max(min(by_memory, by_registers), 1)


def _with_lighter(tiles: list[Tile], problem: Problem) -> list[Tile]:
    """After each tile, a shallower form of which one more fits a multiprocessor, if it has one."""
    card, form, gated, *_ = problem
    found = []
    for tile in tiles:
        depths = (each for each in (tile.depth, tile.depth // 2) if each >= _least_depth(form))
        forms = (
            tile._replace(depth=depth, stages=stages)
            for depth in depths
            for stages in range(tile.stages, 2, -1)
        )
        held = places(tile, card, form, gated)
        lighter = (each for each in forms if places(each, card, form, gated) > held)
        found += [tile, *itertools.islice(lighter, 1)]
    return found


def _least_depth(form: str) -> int:
    return 64 if form == "plain" else 128


def _ladder(problem: Problem) -> list[Tile]:
    return _plain_tiles(problem) if problem.form == "plain" else _quantised_tiles(problem)


def _quantised_tiles(problem: Problem) -> list[Tile]:
    """The weights are the left operand, which alone may come from registers on Hopper."""
    card, form, gated, rows, _, shared_memory = problem
    capability = card.capability
    if rows <= 32:
        rows = 16 if rows <= 16 else 32
        ladder = [Tile(rows, 64, 256, swapped=True)]
        # In FP8, the warp-wide instruction rounds differently from the 64-row one.
        if not (rounds_by_tile(card) or (capability == 90 and "fp8" in form)):
            ladder.append(Tile(16, 32, 256))
    else:
        ladder = [Tile(64, 64, 128, swapped=True), Tile(32, 64, 256, swapped=True)]
        # On sm_100, the larger tile's unpacked weights and its sums overflow tensor memory.
        if rows > 64 and (capability // 10 != 10 or form == "fp8"):
            # Each warp takes 16 columns, or two would unpack the same weights.
            roomy = capability == 90 or not (gated or form == "fp8_weights")
            ladder.insert(0, Tile(128 if roomy else 64, 128, 128, warps=8, swapped=True))
        if gated and form == "fp8_weights" and capability < 90:
            # Two sums, a run's own and 64 rows of inputs would overflow a warp's registers.
            ladder = [tile._replace(rows=32) for tile in ladder[:-2]] + ladder[-1:]

    def fitted(tile: Tile) -> Tile:
        # Two small programs share a multiprocessor, so that one multiplies while the other waits.
        stages = int(shared_memory * tile.warps / 8 / stage_bytes(tile, form, gated))
        if stages < 4 and tile.depth > 128:
            return fitted(tile._replace(depth=128))
        return tile._replace(stages=max(3, min(stages, _MOST_QUANTISED_STAGES)))

    return [fitted(tile) for tile in ladder]


def _plain_tiles(problem: Problem) -> list[Tile]:
    card, _, gated, rows, _, shared_memory = problem
    ladder = next(tiles for most, tiles in _LADDERS.items() if rows <= most)
    if rounds_by_tile(card):
        ladder = [tile for tile in ladder if tile.swapped or tile.rows >= 64]
    elif card.capability != 90:
        # With the warp-wide instruction, operands pass through registers, and these would spill.
        ladder = [
            tile._replace(warps=8) if tile.rows * tile.columns > 8192 else tile
            for tile in ladder
            if tile.columns < 256
        ]
    return [_fitted(tile, gated, shared_memory) for tile in ladder]


def _fitted(tile: Tile, gated: bool, shared_memory: int) -> Tile:
    """The tile with as many stages as shared memory holds. A gated one reads two weight tiles."""
    if gated and tile.columns >= 128:
        tile = tile._replace(columns=tile.columns // 2)
    elif gated:
        tile = tile._replace(depth=max(64, tile.depth // 2))
    while True:
        stages = min(_MOST_STAGES, (shared_memory - 2048) // stage_bytes(tile, "plain", gated))
        if stages >= 3:
            return tile._replace(stages=stages)
        tile = tile._replace(depth=tile.depth // 2)
