"""Chooses attention's tile. Its keys depend on the model alone, and the rest changes no bits."""

from typing import Literal, NamedTuple

from torch import Tensor

from .cards import card, tuning

# Of a tile of queries: for decoding; for forks, drafts and short prompts; for long prompts; and for
# tokens that see later ones, whose mask would not fit in registers beside forks.
Height = Literal["short", "usual", "tall", "two-way"]
FORKING = ("short", "usual")
# With wider heads, the sums of a tall tile would not fit in registers.
_WIDEST_TALL_HEAD = 128


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def tile_rows(head_dim: int, height: Height = "usual") -> int:
    """The queries in a tile. Wide heads have fewer, so that their sums fit in registers."""
    if height == "short":
        return 16
    if height == "tall" and head_dim <= _WIDEST_TALL_HEAD:
        return 128
    return 64 if head_dim <= 256 else 32


def heights_for(queries: Tensor, keys: Tensor) -> list[Height]:
    """Those that causal attention may use, with tensors of these dtypes on their device."""
    if queries.is_cpu or queries.itemsize == 4:
        return ["usual"]
    # On Hopper only the short tile takes the warp-wide instruction, which orders bytes otherwise.
    short_differs = keys.itemsize == 1 and card().capability // 10 == 9
    wanted: dict[Height, bool] = {
        "usual": True,
        "short": tuning().short_queries and not short_differs,
        "tall": tuning().tall_queries,
    }
    return [height for height, is_wanted in wanted.items() if is_wanted]


def attention_tile(head_dim: int, itemsize: int, height: Height) -> AttentionTile:
    rows = tile_rows(head_dim, height)
    if itemsize == 4:
        return AttentionTile(rows, 16, 4 if head_dim <= 64 else 8, 1)
    # Slots are loaded before keys are, so it takes five stages to have two tiles in flight.
    if head_dim <= 128:
        return AttentionTile(rows, 64, 8 if rows > 64 else 4, 5)
    is_light = rows * head_dim <= 16 * 256
    has_room = is_light or card().shared_memory > 200 * 1024
    return AttentionTile(rows, 32, 4 if is_light else 8, 5 if has_room else 3)
