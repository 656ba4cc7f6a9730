"""CUDA graphs, each captured the second time that its work is asked for."""

import gc
import logging
from collections.abc import Callable, Hashable

import torch

from ..streams import capture_stream, capturing
from .memory import is_out_of_memory

log = logging.getLogger(__name__)

Work = Callable[[], None]
# Records work without doing it, and returns what replays it.
Capture = Callable[[Work], Work]


def bucket(count: int, most: int) -> int:
    """The launch size for `count` rows. Kernels skip the rows past the count, so sizes are few."""
    return min(max(16, 1 << (count - 1).bit_length()), most)


def buckets(most: int) -> list[int]:
    return sorted({bucket(1 << power, most) for power in range(most.bit_length() + 1)})


def capture_cuda_graph(work: Work) -> Work:
    """Captures `work`, and returns its replay. Unlike torch.cuda.graph, it neither synchronises
    nor empties the allocator. Work only launches kernels on fixed buffers: graphs own no memory."""
    # A collection could free another graph, which CUDA forbids during a capture.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with capturing, torch.cuda.stream(capture_stream()):
            # A first capture allocates a few bytes, and aborts the process if it cannot. This
            # raises instead, or leaves it a free block.
            torch.empty(1, device="cuda")
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
    finally:
        if collecting:
            gc.enable()
    return graph.replay


class Graphs:
    """A CUDA graph for each key of work. Without `capture`, all work runs eagerly."""

    def __init__(self, capture: Capture | None) -> None:
        self._capture = capture
        self._replays: dict[Hashable, Work | None] = {}

    def run(self, key: Hashable, work: Work) -> None:
        """Runs or replays `work`. One key must always mean the same kernels and arguments."""
        if self._capture is None or key not in self._replays:
            # The first run is eager, so that the first token waits for no capture.
            self._replays[key] = None
            work()
            return
        replay = self._replays[key]
        if replay is None:
            try:
                replay = self._capture(work)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                log.warning("no memory for the graph %s, whose steps will run eagerly", key)
                replay = work
            self._replays[key] = replay
        replay()
