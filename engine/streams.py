"""CUDA streams: the one that captures graphs, and those of the threads that work beside the steps.

torch deals its 32 streams out in turn, so a new one may be one that is already in use.
"""

import functools
import threading

import torch

# The engines of one process share the stream that captures.
capturing = threading.RLock()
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


def wait_for_device(device: torch.device) -> None:
    """Waits for every stream, but not during another engine's capture, which that would break."""
    with capturing:
        torch.cuda.synchronize(device)


def release_spare_memory() -> None:
    """Empties torch's cache. Freeing waits for the device too."""
    if torch.cuda.is_initialized():
        with capturing:
            torch.cuda.empty_cache()
