"""The memory in which layers work: the cache, which lasts, and the scratch, which does not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from prong.kernels.attention import Partials
from prong.kernels.operands import Staging
from prong.kernels.routing import Routes


class RecurrentStates(NamedTuple):
    """What Gated DeltaNet layers keep of each sequence, in place of keys and values."""

    histories: Tensor  # [recurrent layers, states, taps - 1, channels]
    matrices: Tensor  # float32 [recurrent layers, states, value_heads, head_dim, head_dim]


@dataclass(frozen=True)
class Cache:
    """All that lasts from one step to the next."""

    keys_and_values: Tensor  # [full-attention layers, 2, slots, kv_heads, head_dim]
    window_keys_and_values: Tensor  # the same for sliding-window layers, with their own slots
    slot_tokens: Tensor  # [slots]: the token id in each
    slot_table: Tensor  # [rows, positions]: the slot of each
    next_tokens: Tensor  # [rows, 16]: the tokens last drawn, by position
    scales: Tensor | None = None  # [layers, 2, slots, kv_heads], for keys and values in FP8
    window_scales: Tensor | None = None
    side_table: Tensor | None = None  # [rows, positions]: each one's slot in a cache group
    recurrent: RecurrentStates | None = None

    def layer(self, slides: bool, place: int) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """An attention layer's keys, values, scales and slot table."""
        keys, values = (self.window_keys_and_values if slides else self.keys_and_values)[place]
        scales = self.window_scales if slides else self.scales
        slots = self.side_table if slides and self.side_table is not None else self.slot_table
        return keys, values, None if scales is None else scales[place], slots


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
