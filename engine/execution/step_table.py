"""Writes a forward plan as the table that the decoder's kernels read."""

import itertools
from collections.abc import Mapping

import numpy as np

from prong.kernels.attention_items import ItemPlanner, window_section
from prong.kernels.attention_tiles import FORKING, Height, tile_rows
from prong.kernels.recurrent_spans import most_span_words, span_section
from prong.kernels.tables import HEADER_WORDS, ITEM, SPAN, TOKEN, Records, pack, words

from ..errors import StartupError
from ..models.config.description import ModelDescription
from ..plan import PAGE_SIZE, ROWS_LAST_STATE, ForwardPlan, integers
from .image_tokens import ImageMarker

_NO_ITEMS = np.empty(0, ITEM)
# With fewer tokens of prompts, tall tiles would be too few to fill a card.
_TALL_FROM = 512
_Index = Records | slice


def most_words(tokens: int, partials: int) -> int:
    items = (tokens + partials) * words(ITEM)
    return HEADER_WORDS + tokens * words(TOKEN) + max(most_span_words(tokens), 1 + items) + items


def tile_sizes(model: ModelDescription, height: Height = "usual") -> dict[int, int]:
    """For each of the model's windows, the tokens whose queries fill a tile."""
    sizes = {
        window: tile_rows(shape.head_dim, height) // (model.heads // shape.kv_heads)
        for window, shape in model.head_shapes.items()
    }
    if height == "usual" and not all(sizes.values()):
        raise StartupError(
            "num_key_value_heads is too few for so many query heads: use another model"
        )
    return sizes


class StepTables:
    """Writes the int32 table that describes each forward pass, and chooses its attention's tile.

    `tiles` has `tile_sizes` for each height that may be chosen. `window_stride` is the cache's.
    Without `images`, every token is written as text.
    """

    def __init__(
        self,
        tiles: Mapping[Height, Mapping[int, int]],
        segment: int,
        partials: int,
        window_stride: int = PAGE_SIZE,
        images: ImageMarker | None = None,
    ) -> None:
        self._window_stride, self._images = window_stride, images
        self._short, self._segment = tiles.get("short"), segment
        self._planners: dict[Height, dict[int, ItemPlanner]] = {
            height: {
                window: ItemPlanner(size, segment, partials, window)
                for window, size in sizes.items()
            }
            for height, sizes in tiles.items()
            if height != "short"
        }
        self._stamps = itertools.count()

    def write(self, plan: ForwardPlan) -> tuple[Records, Height]:
        rows, starts, sizes, owners, shared, rope_offsets = plan.span_columns()
        span, positions, page_index = _lay_out(starts, sizes, len(plan.token_ids))
        in_page = positions % PAGE_SIZE

        def slots(pages: list[int], stride: int = PAGE_SIZE) -> Records:
            return integers(pages)[page_index] * stride + in_page

        tokens = np.zeros(len(positions), TOKEN)
        tokens["id"] = integers(plan.token_ids)
        tokens["row"] = rows[span]
        tokens["owner"] = owners[span]
        tokens["position"] = positions
        tokens["rope_offset"] = rope_offsets[span]
        tokens["slot"] = own_slots = slots(plan.pages)
        sees_ahead = False
        if plan.images and self._images:
            self._images.mark(tokens, plan.images)
            sees_ahead = bool(tokens["ahead"].any())
        items, height = self._plan_attention(tokens, sizes, shared, sees_ahead)
        if plan.state_slots:
            sources, targets, *checkpoints = np.array([*zip(*plan.state_slots, strict=True)])
            tokens["side_slot"] = targets[span]
            firsts, inherits = sizes.cumsum() - sizes, sources == ROWS_LAST_STATE
            fields = [firsts, sizes, rows, starts, inherits, sources, targets, *checkpoints]
            extra = span_section(np.stack(fields, 1, dtype=np.int32).view(SPAN)[:, 0])
        else:
            pages = plan.window_pages
            tokens["side_slot"] = slots(pages, self._window_stride) if pages else own_slots
            extra = window_section(items[max(items)]) if max(items) else []
        return pack(tokens, items.get(0, _NO_ITEMS), extra, next(self._stamps)), height

    def _plan_attention(
        self, tokens: Records, sizes: Records, shared: Records, sees_ahead: bool
    ) -> tuple[dict[int, Records], Height]:
        is_tall = len(tokens) - len(sizes) >= _TALL_FROM and "tall" in self._planners
        height: Height = "two-way" if sees_ahead else "tall" if is_tall else "usual"
        if height not in FORKING:
            # With only whole segments in common, no item forks.
            shared = shared // self._segment * self._segment
        planners, short = self._planners[height], not sees_ahead and self._short
        items = {window: each.plan(tokens, sizes, shared) for window, each in planners.items()}
        if short and all(each["tokens"].max() <= short[window] for window, each in items.items()):
            height = "short"
        return items, height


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
