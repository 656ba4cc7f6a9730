"""The table of measured tiles, and how a sweep's trials become one. Every time here is made up."""

import random
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.errors import OutOfResources

from benchmarks.card.sweep import same_bits
from benchmarks.card.tile_choice import (
    LEAST_GAIN,
    MOST_WINNERS,
    Trial,
    candidates,
    updated,
    winners,
)
from builder.common_cards import common_cards
from prong.kernels import tiles
from prong.kernels.cards import SHARED_MEMORY, Card
from prong.kernels.tiles import Problem, Tile, choose_tile, possible_tiles, tile_by_rule

FORMS = ("plain", "fp8", "fp8_weights", "int4", "int4_fine", "mxfp4")
DEFAULT, A, B = (Tile(16, columns, 64) for columns in (16, 32, 64))
H100, A100 = Card(90, 132), Card(80, 108)
PROBLEM = Problem(H100, "plain", False, 16, 4096, H100.shared_memory)
CARDS = [card for capability in SHARED_MEMORY for card in common_cards(capability)]


def trial(columns, times, mismatches=()):
    return Trial(PROBLEM._replace(columns=columns), DEFAULT, {DEFAULT: 100} | times, [*mismatches])


def by_columns(table):
    return {problem.columns: tile for problem, tile in table.items()}


@pytest.fixture
def ship(tmp_path, monkeypatch):
    def forget():
        tiles.measured_tiles.cache_clear()
        choose_tile.cache_clear()

    monkeypatch.setattr(tiles, "TABLE", tmp_path / "tiles.json")
    yield lambda table: (tiles.TABLE.write_text(tiles.table_text(table)), forget())
    forget()


def test_the_shipped_table_is_as_a_sweep_writes_it():
    assert tiles.table_text(tiles.measured_tiles()) == tiles.TABLE.read_text()


def test_the_table_comes_before_the_rules_for_its_own_problem_alone(ship):
    ship({PROBLEM: A, PROBLEM._replace(card=A100): B})
    assert choose_tile(PROBLEM) == A != tile_by_rule(PROBLEM)
    assert choose_tile(PROBLEM._replace(card=A100)) == B
    assert choose_tile(PROBLEM, itemsize=4) != A
    changes = Problem(Card(90, 114), "int4", True, 32, 2048, 99 * 1024)._asdict()
    for field, value in changes.items():
        other = PROBLEM._replace(**{field: value})
        assert choose_tile(other) == tile_by_rule(other)


@pytest.mark.parametrize("card", CARDS)
def test_the_possible_tiles_hold_all_that_any_shape_gets(ship, card):
    memory = card.shared_memory
    ship({Problem(card, "int4", True, 64, 4096, memory): A})
    for form in FORMS:
        for gated in (False, True):
            reached = {
                choose_tile(Problem(card, form, gated, rows, columns, memory))
                for rows in (1, 16, 17, 32, 33, 64, 65, 200, 1024, 9472)
                for columns in (*range(16, 6400, 240), 2**14, 2**17)
            }
            assert reached <= set(possible_tiles(card, form, gated, memory))
            assert (A in possible_tiles(card, form, gated, memory)) == (A in reached)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("form", FORMS)
def test_candidates_start_with_the_default_and_are_few_in_all(card, form):
    kernels = set()
    for gated in (False, True):
        for rows in (16, 32, 64, 128, 256, 9472):
            problem = Problem(card, form, gated, rows, 4096, card.shared_memory)
            found = candidates(problem)
            assert found[0] == tile_by_rule(problem)
            assert len(set(found)) == len(found) > 1
            kernels |= {(gated, tile) for tile in found}
    assert len(kernels) < 130


def test_one_bit_or_one_unwritten_value_is_a_mismatch():
    right, out = torch.arange(1, 33).view(4, 8).bfloat16(), torch.zeros(4, 8).bfloat16()
    same, flips, skips, too_large = (Tile(32, 32, depth) for depth in range(4))

    def run(tile, weights):
        if tile == too_large:
            raise OutOfResources(2, 1, "shared memory")
        count = 31 if tile == skips else 32
        out.view(-1)[:count] = right.view(-1)[:count]
        out.view(torch.int16)[2, 5] ^= tile == flips

    matmul = SimpleNamespace(out=out, weight=None, set_live=lambda _: None, run=run)
    verdicts = same_bits(matmul, [DEFAULT, same, skips, too_large, flips])
    assert verdicts == {DEFAULT: True, same: True, skips: False, flips: False}


def test_a_small_win_does_not_count():
    assert by_columns(winners([trial(1, {A: 97.5}), trial(2, {A: 96.5})])) == {2: A}


def test_a_tile_that_is_nearly_the_best_twice_spares_a_second_kernel():
    assert by_columns(winners([trial(1, {A: 80, B: 79}), trial(2, {A: 80, B: 99})])) == {1: A, 2: A}
    assert by_columns(winners([trial(1, {A: 80, B: 70}), trial(2, {A: 80, B: 99})])) == {1: B, 2: A}


def test_a_tile_that_once_gave_other_bits_wins_nowhere():
    trials = [trial(1, {A: 10, B: 90}), trial(2, {B: 90}, mismatches=[A])]
    assert by_columns(winners(trials)) == {1: B, 2: B}


def test_nothing_wins_where_the_default_does_not_repeat_itself():
    assert winners([Trial(PROBLEM, DEFAULT, {A: 10}, [DEFAULT])]) == {}


@pytest.mark.parametrize("seed", range(20))
def test_winners_are_few_and_each_beats_the_default(seed):
    draw = random.Random(seed)
    pool = [Tile(32, 32, depth) for depth in range(30)]
    trials = [
        trial(columns, {tile: draw.uniform(70, 150) for tile in draw.sample(pool, 10)})
        for columns in range(40)
    ]
    table = winners(trials)
    assert 0 < len(set(table.values())) <= MOST_WINNERS
    assert winners([Trial.from_figures(each.as_figures()) for each in trials]) == table
    for problem, _, times, _ in trials:
        assert problem not in table or times[table[problem]] <= 100 * (1 - LEAST_GAIN)


def test_a_sweep_replaces_only_what_it_measured():
    other_card = PROBLEM._replace(card=A100, columns=1)
    old = {other_card: B, trial(1, {}).problem: B, trial(2, {}).problem: B}
    table = updated(old, [trial(1, {B: 100}), trial(2, {A: 50, B: 90})])
    assert table == {other_card: B, trial(2, {}).problem: A}
