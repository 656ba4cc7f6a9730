"""Copies adapters from host memory into the device's slots, beside the steps."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch import Tensor

from ..device.transfer import Fence
from ..streams import side_stream

# A power of two, to which torch rounds pinned memory up. A step's upload waits for at most one.
_PIECE_BYTES = 4 << 20


class SlotCopier:
    """On a GPU, it has a thread and a stream of its own."""

    def __init__(self, slots: Tensor) -> None:
        self._slots, self._piece = slots.flatten(1), _PIECE_BYTES // slots.itemsize
        self._stream = side_stream(slots.device) if slots.is_cuda else None
        self._thread = ThreadPoolExecutor(1, "prong-adapters")

    def staged(self, packed: Tensor) -> list[Tensor]:
        """An adapter's blocks as `send` takes them."""
        pieces = packed.view(-1).split(self._piece)
        return [piece.pin_memory() if self._stream else piece for piece in pieces]

    def send(self, pieces: Sequence[Tensor], slot: int) -> Future[None]:
        """Starts a copy, which waits for the steps that are queued: they may read the slot."""
        queued = Fence(self._slots.device)
        if self._stream:
            return self._thread.submit(self._copy, pieces, slot, queued)
        self._copy(pieces, slot, queued)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _copy(self, pieces: Sequence[Tensor], slot: int, queued: Fence) -> None:
        queued.wait()
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for piece, target in zip(pieces, self._slots[slot].split(self._piece), strict=False):
                target[: len(piece)].copy_(piece)
