"""Running out of memory, on the host or the device."""

import torch


def is_out_of_memory(error: Exception) -> bool:
    """Whether memory ran out. The driver and the host allocator raise plain RuntimeErrors."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
