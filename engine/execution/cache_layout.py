"""Lays the cache out, so that pages, window pages and recurrent states share its memory.

Each full-attention layer has two planes, of keys and of values, and a page is at one place in
them all. A block is a run of pages. The other layers are dealt out among the planes, and when
their cache group holds a block, each keeps a piece of it there.
"""

import math
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from prong.kernels.convolution import TAPS
from prong.kernels.tables import DRAWN_POSITIONS

from ..models.config.attention import HeadShape
from ..models.config.description import ModelDescription
from ..models.config.recurrent import RecurrentConfig
from ..models.layers.memory import Cache, RecurrentStates
from ..models.network import needs_of
from ..plan import PAGE_SIZE
from ..scheduling.pages import pages_for
from .capacity import Capacity

# Where no layer keeps every position, a page holds only its token ids, and should cost little.
_EMPTY_PAGES_A_BLOCK = 64
# In bytes. Triton compiles another variant for a stride that is no multiple of 16 elements.
_ALIGNMENT = 64


class _Block(NamedTuple):
    """A block's place in one plane."""

    pages: int
    nbytes: int
    # How many pairs of planes there are, and how many pieces of what size each plane has.
    pairs: int
    pieces: int
    piece_bytes: int


def _cache_dtype(model: ModelDescription, dtype: torch.dtype) -> torch.dtype:
    return torch.float8_e4m3fn if model.fp8_cache else dtype


def _state_shapes(shape: RecurrentConfig) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of a state's history, and of its matrices, whose heads are divided between two planes."""
    parts, size = math.gcd(2, shape.value_heads), shape.head_dim
    return (TAPS - 1, shape.mixed_heads * size), (parts, shape.value_heads // parts, size, size)


def _block(model: ModelDescription, dtype: torch.dtype) -> _Block:
    def page_bytes(heads: HeadShape) -> int:
        return PAGE_SIZE * heads.kv_heads * heads.head_dim * _cache_dtype(model, dtype).itemsize

    layers = needs_of(model, dtype).cached_layers
    guests = layers["recurrent"] + layers["window"]
    piece = grain = page_bytes(model.sliding_heads)
    if model.recurrent:
        history, matrices = _state_shapes(model.recurrent)
        piece = 4 * math.prod(matrices[1:]) + dtype.itemsize * math.prod(history)
        piece, grain = -(-piece // _ALIGNMENT) * _ALIGNMENT, _ALIGNMENT
    if not layers["full"]:
        return _Block(_EMPTY_PAGES_A_BLOCK, piece, guests, 1, piece)
    pieces, page = -(-guests // layers["full"]), page_bytes(model.full_heads)
    grain = math.lcm(grain, page)
    nbytes = -(-pieces * piece // grain) * grain
    return _Block(nbytes // page, nbytes, layers["full"], pieces, piece)


def least_pool(model: ModelDescription, dtype: torch.dtype, capacity: Capacity) -> Capacity:
    """With the blocks that the model needs at that context, and just the pool for one job."""
    window = model.window if model.window < capacity.context else 0
    block_pages = _block(model, dtype).pages if window or model.recurrent else 0
    capacity = replace(capacity, window=window, block_pages=block_pages)
    # One page more than the context: a fork cannot use the room left in its prompt's last page.
    return capacity.holding(pages_for(capacity.context) + 1, capacity.least_blocks)


def allocate_planes(
    model: ModelDescription,
    dtype: torch.dtype,
    device: torch.device,
    slots: int,
    layers: int,
    heads: HeadShape,
) -> tuple[Tensor, Tensor | None]:
    """Keys and values in memory of their own, and their scales if they are in FP8."""
    empty, shape = partial(torch.empty, device=device), (layers, 2, slots, heads.kv_heads)
    scales = empty(shape, dtype=torch.float32) if model.fp8_cache else None
    return empty((*shape, heads.head_dim), dtype=_cache_dtype(model, dtype)), scales


def allocate_cache(
    model: ModelDescription, capacity: Capacity, dtype: torch.dtype, device: torch.device
) -> Cache:
    """All that lasts between steps. With blocks, several of its tensors are views of one."""
    empty, cache_dtype = partial(torch.empty, device=device), _cache_dtype(model, dtype)
    integers, layers = partial(empty, dtype=torch.int32), needs_of(model, dtype).cached_layers
    slots, window_stride = capacity.pages * PAGE_SIZE, PAGE_SIZE

    apart = partial(allocate_planes, model, dtype, device, slots)
    if not capacity.block_pages:
        full = apart(layers["full"], model.full_heads)
        windowed, states = apart(layers["window"], model.sliding_heads), None
    else:
        block = _block(model, dtype)
        pool = empty((block.pairs, 2, capacity.blocks, block.nbytes), dtype=torch.uint8)

        # A head's scale has the head's own index, so only heads of one width can share these.
        @cache
        def scales_for(head_dim: int) -> Tensor:
            return empty(pool.numel() // head_dim, dtype=torch.float32)

        def pooled(count: int, heads: HeadShape) -> tuple[Tensor, Tensor | None]:
            if not count:
                return apart(0, heads)
            shape = (block.pairs, 2, -1, heads.kv_heads)
            scales = scales_for(heads.head_dim).view(shape) if model.fp8_cache else None
            return pool.view(cache_dtype).view(*shape, heads.head_dim), scales

        full = pooled(layers["full"], model.full_heads)
        windowed = pooled(layers["window"], model.sliding_heads)
        states = _states_in(pool, block, model.recurrent, dtype) if model.recurrent else None
        if capacity.window:
            window_stride = windowed[0].shape[2] // capacity.blocks
    table_shape = (capacity.rows, pages_for(capacity.context) * PAGE_SIZE)
    return Cache(
        keys_and_values=full[0],
        scales=full[1],
        window_keys_and_values=windowed[0],
        window_scales=windowed[1],
        window_stride=window_stride,
        recurrent=states,
        slot_tokens=integers(slots),
        slot_table=integers(table_shape),
        side_table=integers(table_shape) if capacity.block_pages else None,
        next_tokens=integers(capacity.rows, DRAWN_POSITIONS),
    )


def _states_in(
    pool: Tensor, block: _Block, shape: RecurrentConfig, dtype: torch.dtype
) -> RecurrentStates:
    """A piece has a part of a state's matrices and then, in the first plane, its history."""
    history, (parts, *part) = _state_shapes(shape)
    used = pool[..., : block.pieces * block.piece_bytes]
    # [pieces, pairs, blocks, 2, bytes]
    pieces = used.unflatten(3, (block.pieces, block.piece_bytes)).permute(3, 0, 2, 1, 4)
    end = 4 * math.prod(part)
    histories = pieces[..., 0, end : end + dtype.itemsize * math.prod(history)].view(dtype)
    matrices = pieces[..., :parts, :end].view(torch.float32)
    return RecurrentStates(histories.unflatten(3, history), matrices.unflatten(4, part))
