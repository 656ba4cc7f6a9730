"""CUDA streams: the one that captures graphs, and those of the threads that work beside the steps.

torch deals its 32 streams out in turn, so a new one may be one that is already in use.
"""

import functools
import threading

import torch

_choosing = threading.Lock()


@functools.cache
def _reserved() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture_stream() -> torch.cuda.Stream:
    with _choosing:
        return _reserved()


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Any stream but the one that captures, where a thread's work would end up in a graph."""
    taken = capture_stream()
    while (stream := torch.cuda.Stream(device)) == taken:
        pass
    return stream
