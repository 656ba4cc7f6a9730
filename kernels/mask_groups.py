"""Reads a row of logits in groups: the tokens that share one word of a mask."""

import triton
import triton.language as tl

GROUP = tl.constexpr(32)
GROUPS_AT_ONCE = tl.constexpr(256)


@triton.jit
def group_ids(groups):
    return groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def read_groups(row, vocab, table, mask_at, groups):
    """The groups' values, and their bits as in `mask_bits`, from one load a word."""
    ids = group_ids(groups)
    has_word = (groups[:, None] * GROUP < vocab) & (mask_at > 0)
    words = tl.load(table + mask_at + groups[:, None], has_word, -1)
    bits = (words >> tl.arange(0, GROUP)[None, :]) & 1
    return tl.load(row + ids, ids < vocab, float("-inf")), bits
