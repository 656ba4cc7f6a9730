"""A drafter's memory. On the meta device it gives its part of the plan."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prong.kernels.drafts import LANE
from prong.kernels.tables import DRAWN_POSITIONS, HEADER_WORDS, words

from ..execution.buffers import allocate_scratch, total_bytes
from ..execution.cache_layout import allocate_planes
from ..execution.capacity import Capacity
from ..execution.step_table import most_words
from ..models.layers.memory import Scratch
from ..plan import PAGE_SIZE
from .heads import Head
from .weights import DraftNetwork

# With more sequences than this, a step has no time to spare for guesses.
_MOST_LANES = 64
_MOST_PARTIALS = 2048
# What a smaller model may catch up on in one step, which every other job waits for.
_MOST_CATCH_UP = 1024


@dataclass(frozen=True)
class DraftSizes:
    """The sizes of a drafter's memory, which follow from the model's."""

    lanes: int
    catch_up: int
    # Of a window or a catch-up.
    tokens: int
    partials: int

    @classmethod
    def of(cls, capacity: Capacity, is_head: bool) -> "DraftSizes":
        lanes = min(_MOST_LANES, capacity.rows, capacity.draws)
        # A window has up to two drafts, and a smaller model's starts up to one draft earlier.
        window = lanes * (DRAWN_POSITIONS + 1 if is_head else 2 * DRAWN_POSITIONS)
        catch_up = 0 if is_head else min(_MOST_CATCH_UP, capacity.prefill_tokens)
        return cls(lanes, catch_up, max(window, catch_up), min(capacity.partials, _MOST_PARTIALS))


@dataclass(frozen=True)
class DraftBuffers:
    """All of a drafter's memory but its weights and its angles."""

    # The fields in which its `Cache` differs from the model's, whose slots it uses.
    planes: dict[str, Any]
    scratch: Scratch
    table: Tensor
    lanes: Tensor
    progress: Tensor
    # Over its own vocabulary, where that is not the model's.
    logits: Tensor
    # For a head: the window's features, and the tokens that follow a step's.
    inputs: Tensor
    following: Tensor


def allocate_draft_buffers(
    network: DraftNetwork, vocab_size: int, capacity: Capacity, device: torch.device
) -> DraftBuffers:
    needs, is_head = network.builder, isinstance(network, Head)
    own, sizes = needs.model, DraftSizes.of(capacity, is_head)

    def empty(*shape: int, of: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=of, device=device)

    slots, planes = capacity.pages * PAGE_SIZE, dict.fromkeys(("side_table", "recurrent"))
    for prefix, layers, heads in (
        ("", needs.cached_layers["full"], own.full_heads),
        ("window_", needs.cached_layers["window"], own.sliding_heads),
    ):
        pair = allocate_planes(own, needs.dtype, device, slots, layers, heads)
        planes[f"{prefix}keys_and_values"], planes[f"{prefix}scales"] = pair
    claims = network.step_claims if isinstance(network, Head) else ()
    longer = dict.fromkeys(claims, max(capacity.tokens, sizes.tokens))
    own_vocab = network.head_matrix.out_features
    return DraftBuffers(
        planes=planes,
        scratch=allocate_scratch(needs, sizes.tokens, sizes.partials, device, longer),
        table=empty(most_words(sizes.tokens, sizes.partials)),
        lanes=empty(HEADER_WORDS + sizes.lanes * words(LANE)),
        progress=empty(sizes.lanes, 2),
        logits=empty(sizes.lanes * (own_vocab != vocab_size), own_vocab, of=torch.float32),
        inputs=empty(sizes.tokens * is_head, own.hidden_size, of=needs.dtype),
        following=empty(capacity.tokens * is_head),
    )


def drafter_bytes(network: DraftNetwork, vocab_size: int, capacity: Capacity) -> int:
    """Its weights, angles and buffers."""
    rotary = sum(each.rotary_dim for each in {*network.builder.model.head_shapes.values()})
    buffers = allocate_draft_buffers(network, vocab_size, capacity, torch.device("meta"))
    angles = 4 * rotary * (capacity.context + capacity.prefill_tokens)
    return network.builder.nbytes + angles + total_bytes(buffers)
