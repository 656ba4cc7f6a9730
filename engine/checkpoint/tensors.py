"""Finds tensors in safetensors files and copies them to a device, many chunks at a time.

The safetensors library does not tell a tensor's offset, which reading straight into pinned
memory needs, so the header is parsed here.
"""

import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from threading import local

import torch
from torch import Tensor

from ..errors import StartupError
from ..streams import release_spare_memory, side_stream, wait_for_device
from .read_ahead import page_in
from .text_model import plain_name

logger = logging.getLogger(__name__)

CHUNK_BYTES = 16 << 20
READER_THREADS = 12
_SCRATCH_STREAMS = 3
PROGRESS_SECONDS = 5.0
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_FLOATS["F8_E8M0"] = torch.float8_e8m0fnu
# These mean nothing without their scales, so they are never converted.
_CODES = {"F8_E4M3": torch.float8_e4m3fn, "I32": torch.int32, "U8": torch.uint8}
_DTYPES = _FLOATS | _CODES


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    # Byte offsets in the file.
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def expect(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> "StoredTensor":
        """Itself, if it has this shape and dtype. Any plain float will do for another."""
        kinds = [name for name, code in _CODES.items() if code == dtype] or list(_FLOATS)
        if self.dtype not in kinds:
            raise StartupError(
                f"{self.name} in {self.path} is {self.dtype}, "
                f"but config.json implies {' or '.join(kinds[:3])}"
            )
        if self.shape != tuple(shape):
            raise StartupError(
                f"{self.name} in {self.path} has shape {list(self.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if self.size != math.prod(shape) * _DTYPES[self.dtype].itemsize:
            raise _damaged(self.path)
        return self

    def rows(self, span: slice) -> "StoredTensor":
        row_bytes = self.size // self.shape[0]
        start, end = (self.start + row * row_bytes for row in (span.start, span.stop))
        return replace(self, shape=(span.stop - span.start, *self.shape[1:]), start=start, end=end)

    def split(self, count: int) -> list["StoredTensor"]:
        """Equal runs of rows."""
        size = self.shape[0] // count
        return [self.rows(slice(index * size, (index + 1) * size)) for index in range(count)]

    def unstack(self, count: int) -> list["StoredTensor"]:
        """The entries of the first dimension, of which there must be `count`."""
        if len(self.shape) < 2 or self.shape[0] != count or 0 in self.shape:
            raise StartupError(
                f"{self.name} in {self.path} has shape {list(self.shape)}, "
                f"but config.json implies {count} matrices"
            )
        return [replace(each, shape=self.shape[1:]) for each in self.split(count)]


# Brings a tensor to the device as it is stored.
Read = Callable[[StoredTensor], Tensor]


@dataclass(frozen=True)
class Repack:
    """A fill that is more than a copy. `stored` is the largest tensor that it reads."""

    stored: StoredTensor
    target: Tensor
    run: Callable[[Read], None]


# What brings one weight from the checkpoint to the device.
Fill = tuple[StoredTensor, Tensor] | Repack


@dataclass(frozen=True)
class _Chunk:
    """A flat run of a stored tensor that fits a staging buffer, and where it goes."""

    stored: StoredTensor
    target: Tensor


class Checkpoint(dict[str, StoredTensor]):
    """The tensors in some safetensors files, named as in a checkpoint of the text model alone."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.update({plain_name(each.name): each for path in files for each in _read_header(path)})

    def find(self, *names: str) -> StoredTensor:
        """The tensor that has the first of these names, or else the next."""
        for name in names:
            if name in self:
                return self[name]
        raise StartupError(f"the checkpoint has no tensor {names[0]}, which config.json implies")


def same_contents(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.dtype, first.shape, first.size) != (second.dtype, second.shape, second.size):
        return False
    # Small blocks stay in the processor's cache between the read and the comparison.
    block = 256 << 10
    with first.path.open("rb") as one, second.path.open("rb") as other:
        one.seek(first.start)
        other.seek(second.start)
        lengths = (min(block, first.size - done) for done in range(0, first.size, block))
        return all(one.read(length) == other.read(length) for length in lengths)


def read_tensor(stored: StoredTensor) -> Tensor:
    """The tensor as it is stored, in host memory."""
    buffer = torch.empty(stored.size, dtype=torch.uint8, device="cpu")
    _read_into(buffer, stored.path, stored.start)
    return buffer.view(_DTYPES[stored.dtype]).view(stored.shape)


def copy_tensors(fills: Sequence[Fill]) -> None:
    """Fills each contiguous target, converting to its dtype. All is on the device on return."""
    chunks: list[_Chunk | Repack] = []
    for fill in fills:
        chunks += [fill] if isinstance(fill, Repack) else _cut(*fill)
    # Disks and network volumes read ahead, so keep to the files' order.
    chunks.sort(key=lambda chunk: (chunk.stored.path, chunk.stored.start))
    device = chunks[0].target.device
    copier = _Copier(device, min(CHUNK_BYTES, max(chunk.stored.size for chunk in chunks)))
    total, done, logged_at = sum(chunk.stored.size for chunk in chunks), 0, time.monotonic()
    with ThreadPoolExecutor(READER_THREADS, "prong-weights") as pool:
        for size in pool.map(copier.copy, chunks):
            done += size
            if time.monotonic() - logged_at >= PROGRESS_SECONDS:
                logger.info("Read %.1f of %.1f GB of weights", done / 1e9, total / 1e9)
                logged_at = time.monotonic()
    # Each stream would keep its scratch memory for ever.
    if device.type == "cuda":
        release_spare_memory()


class _Copier:
    """Copies chunks from many threads, each with a staging buffer and, on a GPU, a stream.

    Work that allocates on the GPU takes turns on a few streams instead, since each stream keeps
    the most that it ever needed, and all of that must fit in the budget's reserve.
    """

    def __init__(self, device: torch.device, staging_bytes: int) -> None:
        self._device = device
        self._staging_bytes = staging_bytes
        self._thread = local()
        self._on_gpu = device.type == "cuda"
        self._scratch_streams: SimpleQueue[torch.cuda.Stream] = SimpleQueue()
        if self._on_gpu:
            # The targets may reuse memory on which another stream still has work queued.
            wait_for_device(device)
            for _ in range(_SCRATCH_STREAMS):
                self._scratch_streams.put(side_stream(device))

    @torch.inference_mode()
    def copy(self, chunk: _Chunk | Repack) -> int:
        own = self._thread
        if not hasattr(own, "staging"):
            own.staging = torch.empty(
                self._staging_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._on_gpu
            )
            own.stream = side_stream(self._device) if self._on_gpu else None
        with self._stream_for(chunk):
            if isinstance(chunk, Repack):
                chunk.run(self._read)
                self._wait()
            else:
                self._transfer(chunk)
        return chunk.stored.size

    @contextmanager
    def _stream_for(self, chunk: _Chunk | Repack) -> Iterator[None]:
        if not self._on_gpu:
            yield
        elif isinstance(chunk, _Chunk) and _DTYPES[chunk.stored.dtype] == chunk.target.dtype:
            with torch.cuda.stream(self._thread.stream):
                yield
        else:
            # So that a slow volume is still read by every thread.
            page_in(chunk.stored.path, chunk.stored.start, chunk.stored.end)
            stream = self._scratch_streams.get()
            try:
                with torch.cuda.stream(stream):
                    yield
            finally:
                self._scratch_streams.put(stream)

    def _transfer(self, chunk: _Chunk) -> None:
        staged = self._thread.staging[: chunk.stored.size]
        _read_into(staged, chunk.stored.path, chunk.stored.start)
        chunk.target.copy_(staged.view(_DTYPES[chunk.stored.dtype]), non_blocking=self._on_gpu)
        self._wait()  # The next read overwrites the buffer.

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()

    def _read(self, stored: StoredTensor) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=_DTYPES[stored.dtype], device=self._device)
        for chunk in _cut(stored, tensor):
            self._transfer(chunk)
        return tensor


def _read_into(buffer: Tensor, path: Path, start: int) -> None:
    try:
        with path.open("rb") as file:
            file.seek(start)
            count = file.readinto(buffer.numpy().data)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    if count != len(buffer):
        raise _damaged(path)


def _cut(stored: StoredTensor, target: Tensor) -> Iterator[_Chunk]:
    itemsize = _DTYPES[stored.expect(target.shape, target.dtype).dtype].itemsize
    for index, piece in enumerate(target.view(-1).split(CHUNK_BYTES // itemsize)):
        start = stored.start + index * CHUNK_BYTES
        end = start + len(piece) * itemsize
        yield _Chunk(replace(stored, shape=(len(piece),), start=start, end=end), piece)


def _read_header(path: Path) -> list[StoredTensor]:
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(header_size, file_size, _MAX_HEADER_BYTES)))
        data_start = 8 + header_size
        tensors = [
            StoredTensor(
                name,
                path,
                entry["dtype"],
                tuple(entry["shape"]),
                start=data_start + entry["data_offsets"][0],
                end=data_start + entry["data_offsets"][1],
            )
            for name, entry in header.items()
            if name != "__metadata__"
        ]
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(path) from error
    if not all(data_start <= tensor.start <= tensor.end <= file_size for tensor in tensors):
        raise _damaged(path)
    return tensors


def _damaged(path: Path) -> StartupError:
    return StartupError(f"{path} is truncated or is not a safetensors file: download it again")
