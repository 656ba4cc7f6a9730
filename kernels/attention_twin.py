"""Paged attention in plain torch. The sequences of one job read their common keys once."""

import itertools
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from . import fp8
from .attention_tiles import Height
from .tables import STAMP, TOKEN, main_records

# Bounds the mask, which has an element for each pair of a token and a key.
_MOST_TOKENS = 512
_MOST_SEQUENCES = 32


class _Block(NamedTuple):
    """Tokens that attend together, and the slots that any of them sees."""

    tokens: slice
    slots: Tensor
    bias: Tensor | None  # [tokens, slots]: 0 or -inf


def _block(tokens: Any, where: slice, slot_table: Tensor, window: int) -> _Block:
    positions = tokens["position"][where, None]
    start = max(0, positions.min() - window + 1) if window else 0
    rows, row_of_token = np.unique(tokens["row"][where], return_inverse=True)
    newest = positions + tokens["ahead" if window else "full_ahead"][where, None]
    keys = np.arange(start, newest.max() + 1)
    visible = (keys <= newest) & (keys > positions - (window or 2**30))
    slots = slot_table.numpy()[rows, start : newest.max() + 1]
    if len(rows) > 1:
        token, key = np.nonzero(visible)
        slots, column = np.unique(slots[row_of_token[token], key], return_inverse=True)
        visible = np.zeros((len(positions), len(slots)), np.bool_)
        visible[token, column] = True
    bias = None if visible.all() else torch.where(torch.from_numpy(visible), 0.0, -torch.inf)
    return _Block(where, torch.from_numpy(slots.ravel()), bias)


def _blocks(table: Tensor, slot_table: Tensor, window: int) -> list[_Block]:
    tokens = main_records(table, TOKEN)
    bounds, sequences = [0], 0
    for index, (last, this) in enumerate(itertools.pairwise(tokens[["owner", "row"]].tolist()), 1):
        size, new_row = index - bounds[-1], this[1] != last[1]
        # A long run of one row stands alone, where its keys need no merging.
        if this[0] != last[0] or size >= (
            _MOST_SEQUENCES if new_row or sequences else _MOST_TOKENS
        ):
            bounds.append(index)
            sequences = 0
        else:
            sequences += new_row
    spans = itertools.pairwise([*bounds, len(tokens)])
    return [_block(tokens, slice(*span), slot_table, window) for span in spans]


# Every layer of a step has the same blocks: (table, stamp, blocks by window).
_last_step: list[tuple[ref[Tensor], int, dict[int, list[_Block]]] | None] = [None]


def _cached_blocks(table: Tensor, slot_table: Tensor, window: int) -> list[_Block]:
    stamp, last = int(table.numpy()[STAMP.value]), _last_step[0]
    if last is None or last[0]() is not table or last[1] != stamp:
        last = _last_step[0] = (ref(table), stamp, {})
    if window not in last[2]:
        last[2][window] = _blocks(table, slot_table, window)
    return last[2][window]


def _with_sinks(
    queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Adds a key with no value, and a dimension in which it alone meets each head's sink."""
    keys, values = (pad(cached.float(), (0, 1, 0, 0, 0, 1)) for cached in (keys, values))
    keys[-1, :, -1] = 1 / scale
    return torch.cat([queries.float(), sinks[:, None].expand(len(queries), -1, 1)], 2), keys, values


def _capping_bias(queries: Tensor, keys: Tensor, scale: float, cap: float) -> Tensor:
    """[heads, tokens, slots]: what turns each score into its capped value, when added to it."""
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("tkgd,skd->kgts", grouped, keys).flatten(0, 1) * scale
    return (scores / cap).tanh() * cap - scores


def attend_in_torch(
    out: Tensor,
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    slot_table: Tensor,
    table: Tensor,
    partials: object,
    window: int,
    segment: int,
    cache_scales: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    window_items: bool = False,
    cap: float = 0.0,
    height: Height = "usual",
) -> None:
    def cached(index: int, slots: Tensor) -> Tensor:
        cache = (keys, values)[index]
        if cache_scales is None:
            return cache.index_select(0, slots)
        codes = cache.view(torch.uint8).index_select(0, slots)
        return (fp8.as_floats(codes) * cache_scales[index, slots, :, None]).to(out.dtype)

    _, heads, head_dim = out.shape
    scale = scale or head_dim**-0.5
    for tokens, slots, bias in _cached_blocks(table, slot_table, window):
        operands = qkv[tokens, :heads], cached(0, slots), cached(1, slots)
        if cap:
            operands = operands[0].float(), operands[1].float(), operands[2].float()
            bias = _capping_bias(*operands[:2], scale, cap) + (0 if bias is None else bias)
        if sinks is not None:
            operands = _with_sinks(*operands, sinks, scale)
            bias = None if bias is None else pad(bias, (0, 1))
        query, key, value = (operand.transpose(0, 1)[None] for operand in operands)
        # torch misreads a mask that is narrower than the queries.
        bias = None if bias is None else bias.to(query.dtype)
        attended = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, bias, scale=scale, enable_gqa=True
        )
        out[tokens] = attended[0, ..., :head_dim].transpose(0, 1)
