"""Copies between host and device that make neither wait for the other."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prong.kernels.tables import HEADER_WORDS


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """`array`, pinned for a GPU. torch reuses a block only after its copy, so steps may overlap."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], target: Tensor) -> None:
    target[: len(array)].copy_(staged(array, target.device), non_blocking=True)


def clear_table(table: Tensor) -> None:
    """Makes it count nothing. By a copy, since no kernel may write a table."""
    upload(np.zeros(HEADER_WORDS, np.int32), table)


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def download(source: Tensor) -> Tensor:
    """Queues a copy to the host, which is valid only after a later Fence has been passed."""
    target = torch.empty(source.shape, dtype=source.dtype, pin_memory=source.is_cuda)
    return target.copy_(source, non_blocking=True)


class Fence:
    """Marks the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
