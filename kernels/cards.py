"""The kind of GPU in use, and the choices that depend on it. None of them changes a bit."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import triton

# `python -m benchmarks.card` writes it.
TUNINGS = Path(__file__).with_name("tunings.json")

# Bytes of shared memory that one block may have, by compute capability.
SHARED_MEMORY = {
    80: 163 * 1024,
    86: 99 * 1024,
    89: 99 * 1024,
    90: 227 * 1024,
    100: 227 * 1024,
    120: 99 * 1024,
}


class Card(NamedTuple):
    """A kind of GPU: its compute capability, such as 90, and its multiprocessors."""

    capability: int
    multiprocessors: int

    @classmethod
    def named(cls, name: str) -> Self:
        return cls(*map(int, name.removeprefix("sm_").split(" x ")))

    @property
    def name(self) -> str:
        return f"sm_{self.capability} x {self.multiprocessors}"

    @property
    def shared_memory(self) -> int:
        return SHARED_MEMORY.get(self.capability, min(SHARED_MEMORY.values()))


class Tuning(NamedTuple):
    """How a card runs its steps, the matmuls' tiles aside."""

    # When a kernel may start: 0, after the one before it; 1, once that has its inputs; 2, as soon
    # as that has started.
    dependent_launch: int
    # The weights that a matmul fetches into L2 while it waits for its inputs.
    prefetch_mib: int
    # Whether attention has a tile of its own for decoding, and one for long prompts.
    short_queries: bool
    tall_queries: bool
    # Of a recurrent state, for one warp. With fewer, more warps hide each other's waits.
    state_rows: int


@functools.cache
def card() -> Card:
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Card(driver.get_current_target().arch, properties["multiprocessor_count"])


def tuning() -> Tuning:
    """The measured one if the table has this card, or else the rule's."""
    return measured_tunings().get(card()) or tuning_by_rule(card())


@functools.cache
def tuning_by_rule(card: Card) -> Tuning:
    is_early, has_one_tile = card.capability >= 90, rounds_by_tile(card)
    state_rows = 4 if card.multiprocessors > 100 else 8
    return Tuning(int(is_early), 8 * is_early, not has_one_tile, not has_one_tile, state_rows)


def rounds_by_tile(card: Card) -> bool:
    """On sm_100 small tiles take another instruction, which is not known to round the same."""
    return card.capability // 10 == 10


@functools.cache
def measured_tunings() -> dict[Card, Tuning]:
    entries = json.loads(TUNINGS.read_text())
    return {Card.named(name): Tuning(**fields) for name, fields in entries.items()}


def tunings_text(table: Mapping[Card, Tuning]) -> str:
    entries = {each.name: chosen._asdict() for each, chosen in sorted(table.items())}
    return json.dumps(entries, indent=2) + "\n"
