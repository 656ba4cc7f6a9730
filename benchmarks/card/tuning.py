"""The child process that tries each field of a card's `Tuning` in turn, on whole steps."""

import sys
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

import orjson
import torch

from benchmarks.card.steps import Replayed, Step, random_network
from benchmarks.card.timing import median_microseconds
from benchmarks.protocol import announce, report
from benchmarks.shapes import SHAPES
from prong.engine.models.network import Network
from prong.kernels.cards import Card, Tuning, card, measured_tunings, rounds_by_tile, tuning
from prong.kernels.compile_cache import use_checked_cache

# A smaller gain is within the noise.
_LEAST_GAIN = 0.01
# Enough that their weights overflow L2, and that a hybrid has every kind.
_LAYERS = 8
_DECODING = [Step(1, 640), Step(32, 1000)]
_STEPS = {
    "dependent_launch": _DECODING,
    "prefetch_mib": _DECODING,
    "short_queries": [*_DECODING, Step(256, 700)],
    "tall_queries": [Step(1, 0, 1024), Step(1, 4096, 4096)],
    "state_rows": [Step(32, 1000), Step(1, 0, 1024)],
}
_REHEARSED = [Step(2, 20)]


def options_for(card: Card, has_states: bool) -> dict[str, Sequence[Any]]:
    """The values of each field that the card can take."""
    options: dict[str, Sequence[Any]] = {}
    if card.capability >= 90:
        options |= {"dependent_launch": (0, 1, 2), "prefetch_mib": (0, 4, 8, 16, 32)}
    if not rounds_by_tile(card):
        options |= dict.fromkeys(("short_queries", "tall_queries"), (False, True))
    return options | ({"state_rows": (4, 8)} if has_states else {})


def main(shapes: list[str], rehearsal: bool) -> None:
    use_checked_cache()
    announce("tuning")
    networks = [random_network(SHAPES[name], 1 if rehearsal else _LAYERS) for name in shapes]
    hybrids = [network for network in networks if network.builder.model.recurrent]
    best, found, wrong = tuning(), {}, []
    for field, values in options_for(card(), bool(hybrids)).items():
        tunings = list(dict.fromkeys([best, *(best._replace(**{field: each}) for each in values)]))
        steps = _REHEARSED if rehearsal else _STEPS[field]
        models = hybrids if field == "state_rows" else networks
        shares = _shares(tunings[:2] if rehearsal else tunings, models, steps)
        found[field] = [[getattr(each, field), share] for each, share in shares.items()]
        wrong += [each for each, share in shares.items() if share is None]
        best = winner(shares)
    figures = {"card": card().name, "tuning": best._asdict(), "shares": found}
    if wrong:
        figures |= {"problem": "OTHER BITS than the default's", "tail": "\n".join(map(str, wrong))}
    report("tuning", figures)


def winner(shares: dict[Tuning, float | None]) -> Tuning:
    """The first, unless another that gave its bits is clearly faster."""
    faster = {each: s for each, s in shares.items() if s is not None and s <= 1 - _LEAST_GAIN}
    return min(faster, key=faster.__getitem__, default=next(iter(shares)))


def _shares(
    tunings: list[Tuning], networks: list[Network], steps: list[Step]
) -> dict[Tuning, float | None]:
    """The geometric mean of each one's time over the first's, or None if it gave other bits."""
    ratios: dict[Tuning, list[float]] = {each: [] for each in tunings}
    wrong = set()
    for network in networks:
        for step in steps:
            graphs = {}
            for each in tunings:
                measured_tunings()[card()] = each
                graphs[each] = Replayed(network, step)
            took = median_microseconds({each: graph.replay for each, graph in graphs.items()})
            for each, graph in graphs.items():
                ratios[each].append(took[each] / took[tunings[0]])
                if not torch.equal(graph.hidden_states(), graphs[tunings[0]].hidden_states()):
                    wrong.add(each)
    return {each: None if each in wrong else geometric_mean(ratios[each]) for each in tunings}


if __name__ == "__main__":
    main(**orjson.loads(sys.argv[1]))
