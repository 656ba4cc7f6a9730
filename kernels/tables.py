"""The tables through which the host describes a step to the kernels.

A table is one int32 tensor: a header, then records. Counts are read on the device, so a launch
sized for a bucket serves every batch in it, and the programs past the count end at once.
"""

from struct import Struct
from typing import Any

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

Records = NDArray[Any]

HEADER_WORDS = 4
# Word 0 counts the main records (tokens, draws or beam groups); words 1 and 2 count and locate
# the second kind (attention items or top-k requests); word 3 differs from one step to the next.
HEADER, _HEADER = tl.constexpr(HEADER_WORDS), Struct(f"{HEADER_WORDS}i")
SECOND_COUNT, SECOND_AT, STAMP = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)


def _layout(*fields: str) -> np.dtype:
    """A record's dtype: int32 fields, and a float32 for each name that ends in a dot."""
    return np.dtype([(name.rstrip("."), "f4" if "." in name else "i4") for name in fields])


def words(layout: np.dtype) -> int:
    return layout.itemsize // 4


def offsets(layout: np.dtype, *names: str) -> list[Any]:
    return [tl.constexpr((layout.names or ()).index(name)) for name in names]


TOKEN = _layout(
    "id",  # negative: the token that was drawn for this row and position
    "row",
    "position",
    "rope_offset",  # added to the position, to find its row in the table of angles
    "slot",
    "side_slot",  # in a cache group: its keys' slot, or the state that its span ends in
    "first_partial",
    "partials",  # 1: attention writes the output itself
    "owner",  # equal for the tokens of one job
    "ahead",  # sliding-window layers see so many later positions, all in its span
    "full_ahead",  # the same for the other layers: as many, or 0
)
# Consecutive tokens that attend as one tile: to keys that they share, and from `fork` on each to
# its own. An item that forks lies within one segment.
ITEM = _layout("first_token", "tokens", "key_start", "fork", "key_end", "partial")
# A run of one row's tokens, and the slots of its recurrent states.
SPAN = _layout(
    "first_token",
    "tokens",
    "row",
    "position",
    "inherits",  # not 0: start from the state that the row's position before left
    "source",  # otherwise from this one; negative: from zeros
    "target",
    "checkpoint_after",  # 0: no checkpoint
    "checkpoint",
    "guessed",  # so many last tokens may be wrong, and stay out of the target
)
PIECE = _layout("span", "offset")
# The token that a row of image features belongs to.
FEATURE = _layout("token")
DRAW = _layout(
    "hidden",  # the token whose hidden state is scored
    "row",
    "length",
    "target",  # not negative: score this token instead of drawing one
    "key_low",
    "key_high",
    "prompt_length",
    "scores_row",  # the draw's own index, or the row of its processed copy
    "mask_at",  # 0: no mask
    "bias_at",  # (id, value) pairs
    "biases",
    "normalise",
    "top_k",  # 0: off
    "repetition.",
    "frequency.",
    "presence.",
    "inverse_temperature.",  # 1 / temperature
    "noise.",  # 0: take the best token
    "log_min_p.",
    "top_p.",
)
# One request for the k best of a run of values.
TOP_K_REQUEST = _layout(
    "source_at",
    "length",
    "k",
    "entries_at",
    "mask_at",
    "excluded_bit",  # ids whose mask bit equals this are left out
    "logits_at",
    "beam",
    "offset.",
)
BEAMS = _layout("entries_at", "width", "rows_at", "start", "end")

# What the kernels send back.
OUTCOME = _layout("token", "logit.", "normaliser.")
ENTRY = _layout("score.", "token", "logit.", "beam")
# In place of a token: every token was ruled out, or a logit was not finite.
NO_TOKEN, BROKEN_LOGITS = -1, -2
# `next_tokens` holds this many of each row's drawn tokens, by their positions: a draft's, and one.
DRAWN_POSITIONS = 16
DRAWN = tl.constexpr(DRAWN_POSITIONS)

TOKEN_WORDS, DRAW_WORDS = tl.constexpr(words(TOKEN)), tl.constexpr(words(DRAW))
ENTRY_WORDS = tl.constexpr(words(ENTRY))


def pack(main: Records, second: Records, extra: list[Records], stamp: int = 0) -> Records:
    """Header, main records, `extra` (which starts at `extra_at`), then the second kind."""
    # Joining bytes is quicker than numpy's concatenation, and keeps the GIL.
    parts = [part.tobytes() for part in (main, *extra)]
    second_at = HEADER_WORDS + sum(map(len, parts)) // 4
    header = _HEADER.pack(len(main), len(second), second_at, stamp % 2**31)
    return np.frombuffer(bytearray().join([header, *parts, second.tobytes()]), np.int32)


def extra_at(layout: np.dtype, count: int) -> int:
    return HEADER_WORDS + count * words(layout)


def main_records(table: Tensor, layout: np.dtype) -> Records:
    data = table.numpy()
    return data[HEADER_WORDS : extra_at(layout, data[0])].view(layout)


def second_records(table: Tensor, layout: np.dtype) -> Records:
    data = table.numpy()
    return data[data[2] : data[2] + data[1] * words(layout)].view(layout)


@triton.jit
def token_record(table, index):
    return table + HEADER + index * TOKEN_WORDS


@triton.jit
def draw_record(table, index):
    return table + HEADER + index * DRAW_WORDS


@triton.jit
def drawn_token(next_tokens, row, position):
    return next_tokens + row * DRAWN + position % DRAWN


@triton.jit
def load_float(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def float_bits(value):
    return value.to(tl.int32, bitcast=True)


@triton.jit
def mask_bits(table, mask_at, ids, wanted):
    """1 where the mask holds the id, and everywhere when there is no mask."""
    word = tl.load(table + mask_at + (ids >> 5), wanted & (mask_at > 0), other=-1)
    return (word >> (ids & 31)) & 1


def mask_members(table: Tensor, mask_at: int, count: int) -> NDArray[np.bool_]:
    packed = table.numpy()[mask_at : mask_at + -(-count // 32)].view(np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(np.bool_)
