"""Writes a forward plan as the table that the decoder's kernels read."""

import itertools
from collections.abc import Mapping

import numpy as np

from prong.kernels.attention import tile_rows
from prong.kernels.attention_items import ItemPlanner, window_section
from prong.kernels.recurrent_spans import most_span_words, span_section
from prong.kernels.tables import HEADER_WORDS, ITEM, SPAN, TOKEN, Records, pack, words

from ..errors import StartupError
from ..models.config.description import ModelDescription
from ..plan import PAGE_SIZE, ROWS_LAST_STATE, ForwardPlan, integers

_NO_ITEMS = np.empty(0, ITEM)
_Index = Records | slice


def most_words(tokens: int, partials: int) -> int:
    items = (tokens + partials) * words(ITEM)
    return HEADER_WORDS + tokens * words(TOKEN) + max(most_span_words(tokens), 1 + items) + items


def tile_sizes(model: ModelDescription) -> dict[int, int]:
    """For each of the model's windows, the tokens whose queries fill a tile."""
    sizes = {
        window: tile_rows(shape.head_dim) // (model.heads // shape.kv_heads)
        for window, shape in model.head_shapes.items()
    }
    if not all(sizes.values()):
        raise StartupError(
            "num_key_value_heads is too few for so many query heads: use another model"
        )
    return sizes


class StepTables:
    """Writes the int32 table that describes each forward pass. `tiles` is from `tile_sizes`."""

    def __init__(self, tiles: Mapping[int, int], segment: int, partials: int) -> None:
        self._planners = {
            window: ItemPlanner(size, segment, partials, window) for window, size in tiles.items()
        }
        self._stamps = itertools.count()

    def write(self, plan: ForwardPlan) -> Records:
        rows, starts, sizes, owners, shared, rope_offsets = plan.span_columns()
        span, positions, page_index = _lay_out(starts, sizes, len(plan.token_ids))
        in_page = positions % PAGE_SIZE

        def slots(pages: list[int]) -> Records:
            return integers(pages)[page_index] * PAGE_SIZE + in_page

        tokens = np.empty(len(positions), TOKEN)
        tokens["id"] = integers(plan.token_ids)
        tokens["row"] = rows[span]
        tokens["owner"] = owners[span]
        tokens["position"] = positions
        tokens["rope_offset"] = rope_offsets[span]
        tokens["slot"] = own_slots = slots(plan.pages)
        items = {
            window: each.plan(tokens, sizes, shared) for window, each in self._planners.items()
        }
        if plan.state_slots:
            sources, targets, *checkpoints = np.array([*zip(*plan.state_slots, strict=True)])
            tokens["side_slot"] = targets[span]
            firsts, inherits = sizes.cumsum() - sizes, sources == ROWS_LAST_STATE
            fields = [firsts, sizes, rows, starts, inherits, sources, targets, *checkpoints]
            extra = span_section(np.stack(fields, 1, dtype=np.int32).view(SPAN)[:, 0])
        else:
            tokens["side_slot"] = slots(plan.window_pages) if plan.window_pages else own_slots
            extra = window_section(items[max(items)]) if max(items) else []
        return pack(tokens, items.get(0, _NO_ITEMS), extra, next(self._stamps))


def _lay_out(starts: Records, sizes: Records, tokens: int) -> tuple[_Index, Records, _Index]:
    """For each token: its span, its position, and its page among those that the spans list."""
    if tokens == len(sizes):
        return slice(tokens), starts, slice(tokens)
    span = np.arange(len(sizes)).repeat(sizes)
    positions = np.arange(tokens) + (starts + sizes - sizes.cumsum())[span]
    first_pages = starts // PAGE_SIZE
    page_counts = (starts + sizes - 1) // PAGE_SIZE - first_pages + 1
    listed_at = page_counts.cumsum() - page_counts - first_pages
    return span, positions, listed_at[span] + positions // PAGE_SIZE
