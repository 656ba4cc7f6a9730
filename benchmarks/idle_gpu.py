"""Python on a virtual GPU that does no work, so that a start's time is the host's alone.

No PTX is parsed, no kernel runs and none of torch's operations is redone. Fresh memory reads as
zeros, so each draw is of token 0.
"""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any


def plug_in() -> None:
    """Call it before torch is imported. It takes the place of the virtual GPU's own hooks."""
    joins = sys.modules["sitecustomize"].JOINS
    joins.clear()
    joins["triton"] = __name__


def install() -> None:
    import torch
    import triton

    from tests.virtual_gpu.library import Instruction, Kernel
    from tests.virtual_gpu.meter import skip_kernels

    code, zero = ctypes.pointer(Instruction()), torch.Tensor.zero_

    def load(_module: int, function: int, *_: object) -> None:
        Kernel.from_address(function).code = code
        _zero_fresh_memory()

    def zero_on_host(tensor: Any) -> Any:
        return tensor if tensor.is_cuda else zero(tensor)

    skip_kernels(True)
    triton.knobs.runtime.kernel_load_end_hook.add(load)
    torch.Tensor.zero_ = zero_on_host  # type: ignore[method-assign, assignment]


@cache
def _zero_fresh_memory() -> None:
    """All memory that has not been written is a view of one file."""
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # Another thread has closed it.
            if "memfd:rubbish" in os.readlink(entry):
                with entry.open("r+b") as file:
                    file.write(bytes(entry.stat().st_size))
