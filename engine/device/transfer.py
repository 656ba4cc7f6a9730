"""Copies between host and device that make neither wait for the other."""

from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prong.kernels.tables import HEADER_WORDS

# More than the runs of draws in any step but one that scores a long prompt.
_UPLOADS_AHEAD = 8
# A larger upload is not worth keeping memory for.
_MOST_MIRRORED_BYTES = 1 << 18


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


class Mirror:
    """Host memory for the first rows of a tensor, pinned for a GPU and used for copy after copy.

    Making tensors takes several times as long as queueing a small copy, and gives up the GIL.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._host = torch.empty(0)
        # By a number of rows: so many on the device, and on the host as a tensor and as an array.
        self._views: dict[int, tuple[Tensor, Tensor, NDArray[Any]]] = {}

    def upload(self, array: NDArray[Any]) -> None:
        """Queues a copy, which may overwrite a few more rows. The last one must have ended."""
        target, source, staging = self._views_for(len(array))
        staging[: len(array)] = array
        target.copy_(source, non_blocking=True)

    def download(self, rows: int) -> NDArray[Any]:
        """Queues a copy, which is valid from a later Fence until the next copy."""
        source, target, array = self._views_for(rows)
        target.copy_(source, non_blocking=True)
        return array[:rows]

    def _views_for(self, rows: int) -> tuple[Tensor, Tensor, NDArray[Any]]:
        tensor, grain = self._tensor, max(1 << rows.bit_length() >> 4, 16)
        rows = -(-rows // grain) * grain
        if rows not in self._views:
            part = tensor[:rows]
            if len(part) > len(self._host):
                shape = tensor[: 2 * rows].shape
                self._host = torch.zeros(shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
                self._views = {}
            host = self._host[: len(part)]
            self._views[rows] = part, host, host.numpy()
        return self._views[rows]


class Uploader:
    """Uploads to one tensor. The host waits only if it gets `_UPLOADS_AHEAD` copies ahead."""

    def __init__(self, target: Tensor) -> None:
        self._target, self._device = target, target.device
        self._turns: deque[tuple[Mirror, Fence | None]] = deque(
            (Mirror(target), None) for _ in range(_UPLOADS_AHEAD)
        )

    def __call__(self, array: NDArray[Any]) -> None:
        if array.nbytes > _MOST_MIRRORED_BYTES:
            return upload(array, self._target)
        mirror, last_copy = self._turns[0]
        if last_copy is not None:
            last_copy.wait()
        mirror.upload(array)
        self._turns[0] = mirror, Fence(self._device)
        self._turns.rotate(-1)
