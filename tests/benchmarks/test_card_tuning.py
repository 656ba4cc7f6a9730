"""How a card's tuning is chosen, and that every choice gives the same bits."""

from dataclasses import replace

import pytest
import torch

from benchmarks.card.steps import Replayed, Step, random_network
from benchmarks.card.tuning import options_for, winner
from benchmarks.shapes import SHAPES
from prong.kernels import cards
from prong.kernels.cards import Card, Tuning, card, tuning_by_rule

FIRST, NEAR, FAST, WRONG = (Tuning(1, size, True, True, 8) for size in range(4))


def test_the_shipped_table_is_as_the_command_writes_it():
    assert cards.tunings_text(cards.measured_tunings()) == cards.TUNINGS.read_text()


def test_only_a_clear_gain_with_the_same_bits_wins():
    assert winner({FIRST: 1.0, NEAR: 0.995, WRONG: None}) == FIRST
    assert winner({FIRST: 1.0, NEAR: 0.98, FAST: 0.9, WRONG: None}) == FAST


@pytest.mark.parametrize("capability", cards.SHARED_MEMORY)
def test_the_rules_choose_among_the_options(capability):
    kind = Card(capability, 108)
    for field, values in options_for(kind, has_states=True).items():
        assert getattr(tuning_by_rule(kind), field) in values


@pytest.mark.slow
@pytest.mark.parametrize("step", [Step(3, 70), Step(1, 30, 520)])
def test_every_value_of_every_field_gives_the_same_bits(gpu, monkeypatch, step):
    narrow = {"vocab": 1024, "hidden": 128, "intermediate": 128, "heads": 2, "key_heads": 1}
    shape = replace(SHAPES["qwen3.5-9b"], head_size=64, recurrent_heads=(1, 1), **narrow)
    network, rule = random_network(shape, 4), tuning_by_rule(card())

    def hidden_states(**change):
        monkeypatch.setitem(cards.measured_tunings(), card(), rule._replace(**change))
        return Replayed(network, step).hidden_states()

    expected = hidden_states()
    assert expected.isfinite().all()
    for field, values in options_for(card(), has_states=True).items():
        for value in {*values} - {getattr(rule, field)}:
            assert torch.equal(hidden_states(**{field: value}), expected), (field, value)
