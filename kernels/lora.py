"""LoRA: each token's product gains x @ A.T @ B.T, with the A and B of its own adapter.

`shrink` multiplies by A, in a launch of its own. `expand` multiplies that by B, in the matmul's
epilogue. Ranks go in blocks of 16, and a stacked matrix has an A for each of its parts.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation
from .matrix import as_rows
from .tables import HEADER, HEADER_WORDS, Records

BLOCK_RANKS = 16
_RANKS = tl.constexpr(BLOCK_RANKS)
# K is summed in segments of this length, which then fold in order: changing it changes the bits.
_SEGMENT = tl.constexpr(1024)
# Up to this many rows, each segment has programs of its own, and `expand` folds them.
_MOST_SPLIT_ROWS = 2048

# The table's header counts the tokens up to the last with an adapter, counts and locates the
# tiles, and gives the most blocks of any adapter. Then come each token's owner (its adapter's index
# in this step, or -1), each owner's slot and blocks, and the tiles: those two, and some of that
# owner's tokens.
_TILES, _TILES_AT, _MOST_BLOCKS = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
_OWNER_WORDS, _TILE_TOKENS = tl.constexpr(2), tl.constexpr(32)
_TILE_WORDS = tl.constexpr(_OWNER_WORDS.value + _TILE_TOKENS.value)


class Lora(NamedTuple):
    """All the slots' weights for one matrix, and what a step needs to apply them.

    The weights must be finite, since a tile multiplies other tokens' by zero.
    """

    a: Tensor  # [slots, blocks, parts * 16, depth]
    b: Tensor  # [slots, blocks, height, 16], scaled, and with the first two strides of `a`
    # Of the matrix's parts, of which there are at most three.
    heights: tuple[int, ...]
    table: Tensor  # from `lora_table`
    scratch: Tensor  # float32 [at least `scratch_floats`]

    def shrunk(self, rows: int) -> Tensor:
        """x @ A.T, as [rows, segments to fold, blocks, parts * 16]."""
        _, blocks, lines, depth = self.a.shape
        shape = (rows, _segments(rows, depth), blocks, lines)
        return self.scratch[: shape[0] * shape[1] * blocks * lines].view(shape)


def _segments(rows: int, depth: int) -> int:
    return -(-depth // _SEGMENT.value) if rows <= _MOST_SPLIT_ROWS else 1


def scratch_floats(rows: int, depth: int, parts: int, blocks: int) -> int:
    """For steps of up to so many rows."""
    split = min(rows, _MOST_SPLIT_ROWS)
    return max(rows, split * _segments(split, depth)) * blocks * parts * BLOCK_RANKS


def _most_tiles(rows: int, slots: int) -> int:
    return min(rows, rows // _TILE_TOKENS.value + slots)


def table_words(rows: int, slots: int) -> int:
    tiles = _most_tiles(rows, slots)
    return HEADER_WORDS + rows + slots * _OWNER_WORDS.value + tiles * _TILE_WORDS.value


def lora_table(runs: Iterable[tuple[range, int]], blocks: Sequence[int]) -> Records:
    """`runs` are tokens, in order, and their slot. `blocks` has those of each slot's adapter."""
    owners: list[int] = []
    by_slot: dict[int, tuple[int, list[int]]] = {}
    for tokens, slot in runs:
        owner, own = by_slot.setdefault(slot, (len(by_slot), []))
        owners += [-1] * (tokens.start - len(owners)) + [owner] * len(tokens)
        own += tokens
    records, tiles, size = [], [], _TILE_TOKENS.value
    for slot, (_, own) in by_slot.items():
        records += [slot, blocks[slot]]
        own += [-1] * (-len(own) % size)
        for first in range(0, len(own), size):
            tiles += records[-2:] + own[first : first + size]
    tiles_at = HEADER_WORDS + len(owners) + len(records)
    header = [len(owners), len(tiles) // _TILE_WORDS.value, tiles_at, max(records[1::2], default=0)]
    return np.array(header + owners + records + tiles, np.int32)


@triton.jit(do_not_specialize=["blocks", "parts", "segments_each"])
def _shrink(
    shrunk, x, a, table, slot_stride, block_stride, depth, blocks, parts, segments_each,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    first, nth, tile = tl.program_id(0) * COLUMNS, tl.program_id(1), tl.program_id(2)
    record, exists = table + tl.load(table + _TILES_AT), tile < tl.load(table + _TILES)
    record += tile * _TILE_WORDS
    slot = tl.load(record, exists, 0).to(tl.int64)
    width = tl.minimum(tl.load(record + 1, exists, 0), blocks) * parts * _RANKS
    tokens = tl.load(record + _OWNER_WORDS + tl.arange(0, _TILE_TOKENS), exists, -1)
    tokens = tokens.to(tl.int64)[:, None]
    await_inputs(EARLY)
    if first < width:
        columns = first + tl.arange(0, COLUMNS)[None, :]
        block, line = columns // (parts * _RANKS), columns % (parts * _RANKS)
        lines = a + slot * slot_stride + block.to(tl.int64) * block_stride + line * depth
        total = tl.zeros((_TILE_TOKENS, COLUMNS), tl.float32)
        for segment in range(nth * segments_each, (nth + 1) * segments_each):
            partial, start = tl.zeros_like(total), segment * _SEGMENT
            for done in range(start, tl.minimum(start + _SEGMENT, depth), DEPTH):
                at = done + tl.arange(0, DEPTH)
                across, down = at[None, :], at[:, None]
                inputs = tl.load(x + tokens * depth + across, (tokens >= 0) & (across < depth), 0.0)
                weights = tl.load(lines + down, (columns < width) & (down < depth), 0.0)
                partial = tl.dot(inputs, weights, partial, input_precision="ieee")
            total += partial
        target = shrunk + (tokens * tl.num_programs(1) + nth) * blocks * parts * _RANKS + columns
        tl.store(target, total, (tokens >= 0) & (columns < width))


@lru_cache(1)
def _owners_in(words: bytes) -> list[tuple[Tensor | slice, int, int]]:
    covered, _, _, _, *rest = np.frombuffer(words, np.int32).tolist()
    owners, records = np.array(rest[:covered]), np.reshape(rest[covered:], (-1, _OWNER_WORDS.value))
    found: list[tuple[Tensor | slice, int, int]] = []
    for owner, (slot, blocks) in enumerate(records.tolist()):
        tokens = np.flatnonzero(owners == owner)
        run = slice(int(tokens[0]), int(tokens[-1]) + 1)
        found.append(
            (run if run.stop - run.start == len(tokens) else torch.from_numpy(tokens), slot, blocks)
        )
    return found


def _owners(lora: Lora) -> Iterator[tuple[Tensor | slice, int, int]]:
    """Each adapter's tokens, slot and blocks. A step's projections all have one table."""
    words = lora.table.numpy()
    for tokens, slot, blocks in _owners_in(words[: words[_TILES_AT.value]].tobytes()):
        yield tokens, slot, min(blocks, lora.a.shape[1])


def _shrink_twin(x: Tensor, lora: Lora) -> None:
    shrunk = lora.shrunk(len(x))[:, 0]
    for tokens, slot, blocks in _owners(lora):
        product = torch.nn.functional.linear(x[tokens], lora.a[slot, :blocks].flatten(0, 1))
        shrunk[tokens, :blocks] = product.unflatten(1, (blocks, -1)).float()


@operation(_shrink_twin)
def shrink(x: Tensor, lora: Lora) -> None:
    """Leaves x @ A.T in the scratch memory, for the `linear` that follows."""
    (rows, depth), (slots, blocks, lines, _) = x.shape, lora.a.shape
    segments = _segments(rows, depth)
    # A long step reads x once for all the parts. A short one needs the programs.
    columns = 64 if rows > _MOST_SPLIT_ROWS and blocks * lines > BLOCK_RANKS else BLOCK_RANKS
    launch(
        _shrink, (triton.cdiv(blocks * lines, columns), segments, _most_tiles(rows, slots)),
        lora.shrunk(rows), x, lora.a, lora.table, *lora.a.stride()[:2], depth, blocks,
        len(lora.heights), triton.cdiv(depth, _SEGMENT.value) // segments,
        COLUMNS=columns, DEPTH=128 if x.itemsize == 2 else 32, num_stages=4,
    )  # fmt: skip


def expand_arguments(lora: Lora | None, rows: int) -> tuple[Any, ...]:
    """The last arguments of `expand`. A kernel should specialise on none of the last four."""
    if lora is None:
        return (None,) * 9
    shrunk, height = lora.shrunk(rows), lora.b.shape[2]
    second, third, _ = (*accumulate(lora.heights), height, height)[:3]
    strides = lora.b.stride()[:2]
    return shrunk, lora.b, lora.table, *strides, lora.b.shape[1], shrunk.shape[1], second, third


@triton.jit
def _part_of(line, second, third):
    return (line >= second).to(tl.int32) + (line >= third).to(tl.int32)


@triton.jit
def _folded(sources, wanted, segments, stride, AT_ONCE: tl.constexpr):
    total = tl.zeros(sources.shape, tl.float32)
    for done in range(0, segments, AT_ONCE):
        for more in tl.static_range(AT_ONCE):
            segment = done + more
            total += tl.load(sources + segment * stride, wanted & (segment < segments), 0.0)
    return total


@triton.jit
def expand(
    total, rows, first, end, height,
    shrunk, b, table, slot_stride, block_stride, blocks, segments, second, third,
    COLUMNS: tl.constexpr, SWAPPED: tl.constexpr,
):  # fmt: skip
    """Adds the adapters' share to a tile of `tile_product`, whose columns are the matrix's lines
    from `first`, short of `end`. The matrix's later parts start at `second` and `third`.

    Each adapter in the tile takes a turn, in which the other rows and parts gain exact zeros.
    """
    covered = tl.load(table)
    owners = tl.load(table + HEADER + rows, rows < covered, -1)
    last_owner = tl.max(owners)
    first_owner = tl.min(tl.where(owners < 0, last_owner, owners))
    owners, rows = as_rows(owners, SWAPPED), as_rows(rows, SWAPPED).to(tl.int64)
    lines, ranks = as_rows(first + tl.arange(0, COLUMNS), not SWAPPED), tl.arange(0, _RANKS)
    parts, first_part = _part_of(height - 1, second, third) + 1, _part_of(first, second, third)
    own_parts = _part_of(tl.minimum(first + COLUMNS, end) - 1, second, third) + 1 - first_part
    width = blocks * parts * _RANKS
    turns = tl.minimum(blocks, tl.load(table + _MOST_BLOCKS)) * own_parts
    for turn in range(tl.where(last_owner < 0, 0, turns)):
        block, part = turn // own_parts, first_part + turn % own_parts
        at = rows * segments * width + (block * parts + part) * _RANKS + as_rows(ranks, not SWAPPED)
        # A tall tile has no registers for several loads.
        inputs = _folded(shrunk + at, owners >= 0, segments, width, 4 if rows.numel <= 32 else 1)
        inputs = inputs.to(b.dtype.element_ty)
        sources = b + tl.cast(block, tl.int64) * block_stride
        wanted = (lines < end) & (_part_of(lines, second, third) == part)
        for owner in range(first_owner, last_owner + 1):
            record = table + HEADER + covered + owner * _OWNER_WORDS
            slot, has_block = tl.load(record).to(tl.int64), block < tl.load(record + 1)
            places = lines * _RANKS + as_rows(ranks, SWAPPED)
            weights = tl.load(sources + slot * slot_stride + places, wanted & has_block, 0.0)
            own = tl.where((owners == owner) & has_block, inputs, tl.zeros_like(inputs))
            if SWAPPED:
                total = tl.dot(weights, own, total, input_precision="ieee")
            else:
                total = tl.dot(own, weights, total, input_precision="ieee")
    return total


def expand_in_torch(product: Tensor, lora: Lora, rows: int) -> None:
    """`expand`'s twin, for a whole product. `rows` is the length of the x that was shrunk."""
    shrunk = lora.shrunk(rows)[:, 0]
    for tokens, slot, blocks in _owners(lora):
        inputs = shrunk[tokens, :blocks].to(product.dtype).split(BLOCK_RANKS, 2)
        weights = lora.b[slot, :blocks].transpose(0, 1).flatten(1).split(list(lora.heights))
        gains = [own.flatten(1) @ part.T for own, part in zip(inputs, weights, strict=True)]
        product[tokens] += torch.cat(gains, 1)
