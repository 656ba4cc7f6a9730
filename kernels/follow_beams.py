"""Gives each beam its parent's cache slots and its new token. No key or state is copied."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch, operation
from .tables import (
    BEAMS,
    DRAWN_POSITIONS,
    ENTRY,
    ENTRY_WORDS,
    HEADER,
    drawn_token,
    main_records,
    offsets,
    words,
)

ENTRIES_AT, WIDTH, ROWS_AT, START, END = offsets(
    BEAMS, "entries_at", "width", "rows_at", "start", "end"
)
TOKEN, BEAM = offsets(ENTRY, "token", "beam")
BEAMS_WORDS = tl.constexpr(words(BEAMS))
WIDEST = tl.constexpr(1024)
COLUMNS = tl.constexpr(8)
_PROGRAMS_A_GROUP = 8


@triton.jit(do_not_specialize=["context"])
def _follow_beams(
    slot_table, side_table, next_tokens, entries, table, context, EARLY: tl.constexpr
):
    await_inputs(EARLY)
    if tl.program_id(2) > 0:
        slot_table = side_table
    group = table + HEADER + tl.program_id(0) * BEAMS_WORDS
    beams = tl.arange(0, WIDEST)
    inside = beams < tl.load(group + WIDTH)
    chosen = entries + (tl.load(group + ENTRIES_AT) + beams) * ENTRY_WORDS
    all_rows = table + tl.load(group + ROWS_AT)
    rows = tl.load(all_rows + beams, inside, 0).to(tl.int64)
    parents = tl.load(all_rows + tl.load(chosen + BEAM, inside, 0)).to(tl.int64)
    start, end = tl.load(group + START) + tl.program_id(1) * COLUMNS, tl.load(group + END)
    if tl.program_id(1) + tl.program_id(2) == 0:
        tl.store(drawn_token(next_tokens, rows, end), tl.load(chosen + TOKEN, inside), inside)
    for first in range(start, end, tl.num_programs(1) * COLUMNS):
        positions = first + tl.arange(0, COLUMNS)[None, :]
        moving = inside[:, None] & (positions < end)
        slots = tl.load(slot_table + parents[:, None] * context + positions, moving)
        # A row may be both a parent and a child: all are read before any is written.
        tl.debug_barrier()
        tl.store(slot_table + rows[:, None] * context + positions, slots, moving)


def _twin(
    slot_table: Tensor,
    next_tokens: Tensor,
    entries: Tensor,
    table: Tensor,
    groups: int,
    side_table: Tensor | None = None,
) -> None:
    for entries_at, width, rows_at, start, end in main_records(table, BEAMS).tolist():
        rows, chosen = table[rows_at:][:width], entries[entries_at:][:width]
        for slots in [slot_table] if side_table is None else [slot_table, side_table]:
            slots[rows, start:end] = slots[rows[chosen[:, BEAM.value]], start:end]
        next_tokens[rows, end % DRAWN_POSITIONS] = chosen[:, TOKEN.value]


@operation(_twin)
def follow_beams(
    slot_table: Tensor,
    next_tokens: Tensor,
    entries: Tensor,
    table: Tensor,
    groups: int,
    side_table: Tensor | None = None,
) -> None:
    tables = [slot_table] if side_table is None else [slot_table, side_table]
    launch(
        _follow_beams, (groups, _PROGRAMS_A_GROUP, len(tables)), slot_table, tables[-1],
        next_tokens, entries, table, slot_table.shape[1], num_warps=8,
    )  # fmt: skip
