"""Which tiles a sweep tries, and which of them enter the table."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple, Self

from benchmarks.protocol import Figures
from prong.kernels.cards import Card, rounds_by_tile
from prong.kernels.tiles import Problem, Tile, possible_tiles, stage_bytes, tile_by_rule

# A smaller gain is within the noise, and not worth one more kernel in the image.
LEAST_GAIN = 0.03
# For a format and a gating.
MOST_WINNERS = 6
_MOST_STAGES = 8


class Trial(NamedTuple):
    """What a sweep found for one problem."""

    problem: Problem
    default: Tile
    # Microseconds, for each tile that gave the default's bits.
    times: dict[Tile, float]
    mismatches: list[Tile]

    def as_figures(self) -> Figures:
        return {
            "for": [list(self.problem.card), *self.problem[1:]],
            "default": list(self.default),
            "times": [[list(tile), took] for tile, took in self.times.items()],
            "mismatches": [list(tile) for tile in self.mismatches],
        }

    @classmethod
    def from_figures(cls, figures: Figures) -> Self:
        times = {Tile(*tile): took for tile, took in figures["times"]}
        mismatches = [Tile(*tile) for tile in figures["mismatches"]]
        card, *rest = figures["for"]
        return cls(Problem(Card(*card), *rest), Tile(*figures["default"]), times, mismatches)


def candidates(problem: Problem) -> list[Tile]:
    """The rule's tile first, then the others that the image holds, then new ones. They come from
    one small set for all problems, so that few kernels are compiled and a winner serves many."""
    card, form, gated, rows, _, shared_memory = problem
    known = possible_tiles(card, form, gated, shared_memory)
    new = _plain_tiles(gated) if form == "plain" else _quantised_tiles()
    fitted = [staged for tile in new for staged in _staged(tile, problem)]
    # A tile of more rows than the launch wastes them, and one of far fewer rereads the weights.
    heights = range(min(max(rows // 4, 16), 64, tile_by_rule(problem).rows), max(rows, 16) + 1)
    others = [t for t in (*known, *fitted) if t.rows in heights and _rounds_alike(t, problem)]
    return list(dict.fromkeys([tile_by_rule(problem), *others]))


def _plain_tiles(gated: bool) -> list[Tile]:
    """A gated tile holds two sums, and so has half the columns."""
    few_rows = [
        Tile(rows, columns, depth, swapped=columns >= 64)
        for rows in (16, 32)
        for columns, depth in ((32, 128), (32, 256), (64, 64), (64, 128), (64, 256), (128, 128))
    ]
    many_rows = [
        Tile(rows, columns // (1 + gated), depth, warps)
        for rows, columns, depth, warps in (
            (64, 32, 128, 4), (64, 64, 64, 4), (64, 64, 128, 4), (64, 128, 64, 4),
            (64, 128, 128, 4), (64, 256, 64, 4), (128, 32, 128, 4), (128, 64, 64, 4),
            (128, 64, 128, 8), (128, 128, 64, 4), (128, 128, 64, 8), (128, 256, 64, 8),
            (256, 128, 64, 8),
        )
    ]  # fmt: skip
    return [*few_rows, *many_rows]


def _quantised_tiles() -> list[Tile]:
    """The weights are the left operand, and each warp unpacks 16 columns of them."""
    sizes = itertools.product((16, 32, 64, 128), (64, 128), (128, 256))
    return [
        Tile(rows, columns, depth, columns // 16, swapped=True)
        for rows, columns, depth in sizes
        if rows <= 32 or depth == 128
    ]


def _staged(tile: Tile, problem: Problem) -> list[Tile]:
    """With as many stages as fit a multiprocessor, and as fit twice."""
    each = stage_bytes(tile, problem.form, problem.gated)
    counts = ((problem.shared_memory // share - 2048) // each for share in (1, 2))
    return [tile._replace(stages=min(count, _MOST_STAGES)) for count in counts if count >= 3]


def _rounds_alike(tile: Tile, problem: Problem) -> bool:
    """Leaves out the tiles that the rules avoid because they take another instruction."""
    card = problem.card
    is_picky = rounds_by_tile(card) or (card.capability == 90 and "fp8" in problem.form)
    return not is_picky or (tile.columns if tile.swapped else tile.rows) >= 64


def winners(trials: list[Trial]) -> dict[Problem, Tile]:
    """Tiles are admitted one by one, the most useful first. Each takes the problems on which it
    beats by LEAST_GAIN what they have so far. One that ever gave other bits never wins."""
    table: dict[Problem, Tile] = {}
    for kind in {_kind(trial) for trial in trials}:
        alike = [trial for trial in trials if _kind(trial) == kind]
        barred = {tile for trial in alike for tile in trial.mismatches}
        tiles = sorted({tile for trial in alike for tile in trial.times} - barred)
        for _ in range(MOST_WINNERS if tiles else 0):
            gains = {tile: _gains(tile, alike, table) for tile in tiles}
            best = max(tiles, key=lambda tile: sum(gains[tile].values()))
            table |= dict.fromkeys(gains[best], best)
    return table


def _kind(trial: Trial) -> tuple[str, bool]:
    return trial.problem.form, trial.problem.gated


def _gains(tile: Tile, trials: list[Trial], table: Mapping[Problem, Tile]) -> dict[Problem, float]:
    gains = {
        problem: 1 - times[tile] / times[table.get(problem, default)]
        for problem, default, times, _ in trials
        if tile in times and default in times
    }
    return {problem: gain for problem, gain in gains.items() if gain >= LEAST_GAIN}


def updated(table: Mapping[Problem, Tile], trials: list[Trial]) -> dict[Problem, Tile]:
    """What was swept replaces its old entries, and the rest stay."""
    swept = {trial.problem for trial in trials}
    return {problem: table[problem] for problem in table.keys() - swept} | winners(trials)
