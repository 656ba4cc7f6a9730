"""Writes a forward plan as the table that the decoder's kernels read."""

import numpy as np

from prong.engine.plan import PAGE_SIZE, ForwardPlan
from prong.kernels.attention_items import plan_items
from prong.kernels.tables import HEADER_WORDS, ITEM, TOKEN, Records, pack, words


def most_words(tokens: int, partials: int) -> int:
    return HEADER_WORDS + tokens * words(TOKEN) + (tokens + partials) * words(ITEM)


def write_table(plan: ForwardPlan, group: int, segment: int, partials: int, stamp: int) -> Records:
    rows, starts, sizes, owners, shared = np.array(plan.spans).reshape(-1, 5).T
    span = np.repeat(np.arange(len(sizes)), sizes)
    positions = np.arange(len(span)) + (starts - np.cumsum(sizes) + sizes)[span]
    first_pages = starts // PAGE_SIZE
    page_counts = (starts + sizes - 1) // PAGE_SIZE - first_pages + 1
    listed_at = np.cumsum(page_counts) - page_counts - first_pages
    pages = np.array(plan.pages)[listed_at[span] + positions // PAGE_SIZE]

    tokens = np.empty(len(span), TOKEN)
    tokens["id"] = plan.token_ids
    tokens["row"] = rows[span]
    tokens["owner"] = owners[span]
    tokens["position"] = positions
    tokens["slot"] = pages * PAGE_SIZE + positions % PAGE_SIZE
    return pack(tokens, plan_items(tokens, sizes, shared, group, segment, partials), [], stamp)
