"""CUDA graphs, each captured the second time that its work is asked for."""

import gc
from collections.abc import Callable, Hashable

import torch

Work = Callable[[], None]
# Records work without doing it, and returns what replays it.
Capture = Callable[[Work], Work]


def bucket(count: int, most: int) -> int:
    """The launch size for `count` rows. Kernels skip the rows past the count, so sizes are few."""
    return min(max(16, 1 << (count - 1).bit_length()), most)


def buckets(most: int) -> list[int]:
    return sorted({bucket(1 << power, most) for power in range(most.bit_length() + 1)})


def capture_cuda_graph(work: Work) -> Work:
    """Unlike torch.cuda.graph, this neither synchronises nor empties the allocator. The work only
    launches kernels on fixed buffers, so graphs own no memory."""
    graph = torch.cuda.CUDAGraph()
    # A collection could free another graph, which CUDA forbids during a capture.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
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
    def __init__(self, capture: Capture | None) -> None:
        self._capture = capture
        self._replays: dict[Hashable, Work | None] = {}

    def run(self, key: Hashable, work: Work) -> None:
        """All work under one key must launch the same kernels with the same arguments."""
        if self._capture is None or key not in self._replays:
            # The first run is eager, so that the first token waits for no capture.
            self._replays[key] = None
            work()
            return
        replay = self._replays[key]
        if replay is None:
            replay = self._replays[key] = self._capture(work)
        replay()
