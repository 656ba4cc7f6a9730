"""Writes a forward plan as the table that the decoder's kernels read."""

from collections.abc import Mapping

import numpy as np

from prong.kernels.attention import tile_rows
from prong.kernels.attention_items import plan_items, window_section
from prong.kernels.recurrent_spans import most_span_words, span_section
from prong.kernels.tables import HEADER_WORDS, ITEM, SPAN, TOKEN, Records, pack, words

from ..errors import StartupError
from ..models.config.description import ModelDescription
from ..plan import PAGE_SIZE, ROWS_LAST_STATE, ForwardPlan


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


def write_step_table(
    plan: ForwardPlan, tiles: Mapping[int, int], segment: int, partials: int, stamp: int
) -> Records:
    """The int32 table that describes one forward pass. `tiles` is from `tile_sizes`."""
    rows, starts, sizes, owners, shared, rope_offsets = plan.span_columns()
    span = np.repeat(np.arange(len(sizes)), sizes)
    first_tokens = np.cumsum(sizes) - sizes
    positions = np.arange(len(span)) + (starts - first_tokens)[span]
    first_pages = starts // PAGE_SIZE
    page_counts = (starts + sizes - 1) // PAGE_SIZE - first_pages + 1
    listed_at = np.cumsum(page_counts) - page_counts - first_pages
    page_index = listed_at[span] + positions // PAGE_SIZE

    def slots(pages: list[int]) -> Records:
        return np.array(pages)[page_index] * PAGE_SIZE + positions % PAGE_SIZE

    tokens = np.zeros(len(span), TOKEN)
    tokens["id"] = plan.token_ids
    tokens["row"] = rows[span]
    tokens["owner"] = owners[span]
    tokens["position"] = positions
    tokens["rope_offset"] = rope_offsets[span]
    tokens["slot"] = slots(plan.pages)
    items = {
        window: plan_items(tokens, sizes, shared, size, segment, partials, window)
        for window, size in tiles.items()
    }
    extra = []
    if plan.state_slots:
        sources, targets, *checkpoints = np.array([*zip(*plan.state_slots, strict=True)])
        tokens["side_slot"] = targets[span]
        inherits = sources == ROWS_LAST_STATE
        fields = [first_tokens, sizes, rows, starts, inherits, sources, targets, *checkpoints]
        extra = span_section(np.stack(fields, 1, dtype=np.int32).view(SPAN)[:, 0])
    else:
        tokens["side_slot"] = slots(plan.window_pages) if plan.window_pages else tokens["slot"]
        extra = window_section(items[max(items)]) if max(items) else []
    return pack(tokens, items.get(0, np.empty(0, ITEM)), extra, stamp)
