"""Brings the start of a matmul's weights into L2, while the kernels before it still run."""

import triton
import triton.language as tl

from .cards import card, tuning
from .matrix import Matrix
from .tiles import Tile, places

# With more rows, a matmul is hardly bound by reading its weights.
MOST_ROWS = tl.constexpr(64)
# No tile has more lines of weights, nor a program more threads.
_MOST_LINES = tl.constexpr(256)


def prefetch_sizes(
    weight: Matrix, form: str, rows: int, tile: Tile, gated: bool
) -> tuple[int, int]:
    """The bytes of a line of weights, and how many of them a program fetches ahead."""
    line = weight.values.shape[-1] * weight.values.itemsize
    if rows > MOST_ROWS.value or line % 16:
        return line, 0
    at_once = places(tile, card(), form, gated) * tile.columns * (1 + gated)
    share = (tuning().prefetch_mib << 20) // min(weight.out_features, at_once)
    return line, min(line, share // 128 * 128)


@triton.jit
def prefetch_weights(values, first, width, line, ahead, COLUMNS: tl.constexpr, GATED: tl.constexpr):
    """For the tile whose columns start at `first`. The sizes are from `prefetch_sizes`."""
    nth = tl.arange(0, _MOST_LINES)
    column, half = first + nth % COLUMNS, nth // COLUMNS
    source = values.to(tl.pointer_type(tl.int8)) + (column + half * width).to(tl.int64) * line
    size = tl.where((column < width) & (half <= GATED), ahead, 0)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r", [source, size], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
