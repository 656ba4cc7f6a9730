"""The memory in which layers work: the cache, which lasts, and the scratch, which does not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from prong.kernels.attention import Partials
from prong.kernels.operands import Staging
from prong.kernels.routing import Routes

from ...plan import PAGE_SIZE


class RecurrentStates(NamedTuple):
    """What Gated DeltaNet layers keep of each sequence, in place of keys and values."""

    histories: Tensor  # [pieces, pairs, slots, taps - 1, channels]
    matrices: Tensor  # float32 [pieces, pairs, slots, parts, heads of a part, head_dim, head_dim]

    def layer(self, place: int) -> tuple[Tensor, Tensor]:
        """A layer's histories and matrices."""
        at = divmod(place, self.histories.shape[1])
        return self.histories[at], self.matrices[at]


@dataclass(frozen=True)
class Cache:
    """All that lasts from one step to the next. `execution/cache_layout.py` lays it out."""

    keys_and_values: Tensor  # [full-attention layers, 2, slots, kv_heads, head_dim]
    window_keys_and_values: Tensor  # the same for sliding-window layers, several to a plane
    slot_tokens: Tensor  # [slots]: the token id in each
    slot_table: Tensor  # [rows, positions]: the slot of each
    next_tokens: Tensor  # [rows, 16]: the tokens last drawn, by position
    scales: Tensor | None = None  # [layers, 2, slots, kv_heads], for keys and values in FP8
    window_scales: Tensor | None = None
    side_table: Tensor | None = None  # [rows, positions]: each one's slot in a cache group
    recurrent: RecurrentStates | None = None
    # The slots from one window page to the next. Those between are other layers'.
    window_stride: int = PAGE_SIZE

    def layer(self, slides: bool, place: int) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """An attention layer's keys, values, scales and slot table."""
        planes = self.window_keys_and_values if slides else self.keys_and_values
        piece, pair = divmod(place, len(planes))
        own = pair, slice(None), slice(piece * PAGE_SIZE, None)
        keys, values = planes[own]
        scales = self.window_scales if slides else self.scales
        slots = self.side_table if slides and self.side_table is not None else self.slot_table
        return keys, values, None if scales is None else scales[own], slots


class Buffer(NamedTuple):
    """A part's claim on scratch memory: `shape` for each token. Claims of one name overlap."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Scratch:
    """Memory that holds nothing between steps, with room for the largest."""

    # By name, each as large as its largest claim.
    buffers: Mapping[str, Tensor]
    partials: Partials
    staging: Staging | None
    routes: Routes | None
