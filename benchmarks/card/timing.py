"""Times graphs against each other."""

import statistics
from collections.abc import Mapping
from typing import TypeVar

import torch

from benchmarks.protocol import VIRTUAL_GPU
from prong.engine.device.graphs import Work

K = TypeVar("K")

_ROUNDS = 9
# After the second round, a graph that is this much slower than the best is not timed again.
_HOPELESS = 1.3


def median_microseconds(replays: Mapping[K, Work]) -> dict[K, float]:
    """From an empty L2. The graphs take turns, so that a card that warms up slows all alike, and
    the first is timed in every round."""
    card = torch.cuda.get_device_properties(0)
    # Reading it empties L2, and leaves nothing to be written back. It also keeps the card busy
    # while the host launches the graph.
    evictor = torch.ones(2 * card.L2_cache_size + 1, device="cuda")
    samples: dict[K, list[float]] = {key: [] for key in replays}
    keys = list(replays)
    for turn in range(3 if card.name == VIRTUAL_GPU else _ROUNDS):
        for key in keys:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            evictor.sum()
            start.record()
            replays[key]()
            end.record()
            end.synchronize()
            samples[key].append(1000 * start.elapsed_time(end))
        if turn and keys:
            limit = _HOPELESS * min(min(samples[key]) for key in keys)
            keys = [key for key in keys if key == keys[0] or min(samples[key]) <= limit]
    # A graph's first launch also uploads it.
    return {key: statistics.median(each[1:]) for key, each in samples.items()}
