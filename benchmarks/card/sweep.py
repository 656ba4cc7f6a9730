"""The child process that tries tiles on each matmul of some models: their bits, then their time."""

import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import orjson
import torch
from triton.errors import TritonError

from benchmarks.card.matmuls import Matmul, compile_dry, matmuls_of, random_matrix
from benchmarks.card.stage import UNITS
from benchmarks.card.tile_choice import Trial, candidates
from benchmarks.card.timing import median_microseconds
from benchmarks.protocol import VIRTUAL_GPU, announce, report
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_config
from prong.engine.device.graphs import capture_cuda_graph
from prong.engine.models.config.description import read_description
from prong.kernels.compile_cache import use_checked_cache
from prong.kernels.tiles import Problem, Tile

# A graph launches the matmul on each of several matrices, of about this many bytes in all.
_WEIGHT_BYTES = 2**30
_FEWEST_LAUNCHES, _MOST_LAUNCHES = 2, 16
# A rehearsal tries this many tiles, on launches of this many rows.
_FEW_TILES, _FEW_ROWS = 2, 16


def main(shapes: list[str], done: list[str], rehearsal: bool) -> None:
    use_checked_cache()
    torch.manual_seed(0)
    problems = {
        problem: matmuls
        for problem, matmuls in _problems(shapes).items()
        if not rehearsal or problem.rows == _FEW_ROWS
    }
    report(UNITS, {"names": [_name(problem) for problem in problems]})
    tiles = {
        problem: candidates(problem)[: _FEW_TILES if rehearsal else None]
        for problem in problems
        if _name(problem) not in done
    }
    _compile_all(problems, tiles)
    for problem in tiles:
        announce(_name(problem))
        trial = _try(problem, problems[problem], tiles[problem])
        figures = trial.as_figures()
        if trial.mismatches:
            figures["problem"] = "OTHER BITS than the default tile's"
            figures["tail"] = "\n".join(map(str, trial.mismatches))
        report(_name(problem), figures)


def _name(problem: Problem) -> str:
    _, form, gated, rows, columns, shared_memory = problem
    return f"{form}{' gated' * gated} {rows} x {columns} in {shared_memory // 1024} KiB"


def _problems(shapes: list[str]) -> dict[Problem, list[Matmul]]:
    """The first model's first, and each model's from the fewest rows up."""
    problems: dict[Problem, list[Matmul]] = defaultdict(list)
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder:
            write_config(SHAPES[shape], Path(folder))
            found = matmuls_of(read_description(Path(folder)))
        for problem in sorted(found, key=lambda problem: problem.rows):
            problems[problem] += found[problem]
    return problems


def _compile_all(problems: dict[Problem, list[Matmul]], tiles: dict[Problem, list[Tile]]) -> None:
    """On every core, before any timing. What fails or is missed here is compiled as it is tried."""
    variants = {
        (tile, problem.form, problem.gated, matmul.operation, matmul.out.dtype): (
            problem.card, tile, matmul,
        )
        for problem in tiles
        for tile in tiles[problem]
        for matmul in problems[problem]
    }  # fmt: skip
    # A process takes as long to start as a few kernels to compile.
    workers = min(len(os.sched_getaffinity(0)), 1 + len(variants) // 8)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for task in as_completed(pool.submit(compile_dry, *each) for each in variants.values()):
            if error := task.exception():
                print(f"Not compiled ahead: {error!r:.200}")


def _try(problem: Problem, matmuls: list[Matmul], tiles: list[Tile]) -> Trial:
    """A tile's time is its sum over the matmuls, and it must give the right bits in each."""
    times, mismatches = dict.fromkeys(tiles, 0.0), []
    for matmul in map(Matmul.filled, matmuls):
        verdicts = same_bits(matmul, list(times))
        mismatches += [tile for tile, same in verdicts.items() if not same]
        took = _microseconds(matmul, [tile for tile, same in verdicts.items() if same])
        times = {tile: times[tile] + took[tile] for tile in took}
        if tiles[0] not in times:
            break
    return Trial(problem, tiles[0], times, mismatches)


def same_bits(matmul: Matmul, tiles: list[Tile]) -> dict[Tile, bool]:
    """Whether each tile, the first too, repeats the first's output, on a ragged count of rows.
    One that cannot be compiled or loaded has no verdict."""
    out, before = matmul.out, matmul.out.clone()
    matmul.set_live(len(out) - 1)
    matmul.run(tiles[0], [matmul.weight])
    expected, verdicts = out.clone(), {}
    if torch.equal(expected, before):
        raise RuntimeError(f"{tiles[0]} wrote nothing")
    for tile in tiles:
        out.copy_(before)
        try:
            matmul.run(tile, [matmul.weight])
        except (TritonError, RuntimeError) as error:
            print(f"Left out {tile}: {error!r:.200}")
            continue
        try:
            verdicts[tile] = torch.equal(out, expected)
        except RuntimeError as fault:
            fault.add_note(f"The tile was {tile}.")
            raise
    return verdicts


def _microseconds(matmul: Matmul, tiles: list[Tile]) -> dict[Tile, float]:
    """Each tile's time for a launch, in a graph."""
    launches = _WEIGHT_BYTES // matmul.weight.values.nbytes
    launches = min(max(launches, _FEWEST_LAUNCHES), _MOST_LAUNCHES)
    if torch.cuda.get_device_name() == VIRTUAL_GPU:
        launches = 1
    weights = [random_matrix(matmul.weight) for _ in range(launches)]
    matmul.set_live(len(matmul.out))
    replays = {tile: capture_cuda_graph(partial(matmul.run, tile, weights)) for tile in tiles}
    return {tile: took / launches for tile, took in median_microseconds(replays).items()}


if __name__ == "__main__":
    main(**orjson.loads(sys.argv[1]))
