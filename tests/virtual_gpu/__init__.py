"""A virtual GPU, which runs unchanged CUDA torch and Triton on the CPU: see docs/virtual-gpu.md."""

import ctypes

# The compute capabilities that VGPU_ARCH may name.
TARGETS = (80, 86, 89, 90, 120)
DEFAULT_TARGET = 90


def is_virtual() -> bool:
    """Whether this process runs on the virtual GPU."""
    return hasattr(ctypes.CDLL(None), "vgpu_enqueue")
