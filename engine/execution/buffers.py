"""Allocates all the memory that steps will ever use. On the meta device it gives the budget."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prong.kernels.attention import Partials
from prong.kernels.convolution import TAPS
from prong.kernels.normaliser import CHUNK
from prong.kernels.operands import Staging
from prong.kernels.routing import Routes
from prong.kernels.tables import DRAWN_POSITIONS, ENTRY, OUTCOME, words

from ..models.config.description import ModelDescription
from ..models.layers.memory import Cache, RecurrentStates, Scratch
from ..models.network import needs_of
from ..plan import PAGE_SIZE
from ..sampling import draw_table
from ..sampling.sampler import TOP_K_PROGRAMS, SamplingBuffers
from ..sampling.top_k_plan import most_entries
from ..token_mask import mask_words
from . import step_table


@dataclass(frozen=True)
class Capacity:
    """The sizes of a runner's memory, which bound what a step and the cache can hold."""

    pages: int
    rows: int
    context: int
    prefill_tokens: int
    # How many rows of logits exist at once.
    draws: int = 256
    partials: int = 8192
    # Attention folds its keys in segments of this length: changing it changes the bits.
    segment: int = 512
    # Slots for the states of a model with recurrent layers.
    states: int = 0
    # Sliding-window layers' own pages. With none, they keep every position as other layers do.
    window: int = 0
    window_pages: int = 0

    @property
    def tokens(self) -> int:
        return self.prefill_tokens + self.rows


@dataclass(frozen=True)
class Buffers:
    """All of a runner's memory but the weights. `table` describes the step under way."""

    table: Tensor
    cache: Cache
    scratch: Scratch
    sampling: SamplingBuffers


def allocate_buffers(
    model: ModelDescription, capacity: Capacity, dtype: torch.dtype, device: torch.device
) -> Buffers:
    def empty(*shape: int, of: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=of, device=device)

    def integers(*shape: int) -> Tensor:
        return empty(*shape, of=torch.int32)

    def floats(*shape: int) -> Tensor:
        return empty(*shape, of=torch.float32)

    needs = needs_of(model, dtype)
    tokens, slots, vocab = capacity.tokens, capacity.pages * PAGE_SIZE, model.vocab_size
    draws, chunks = min(capacity.draws, tokens), -(-vocab // CHUNK)
    whole_pages = -(-capacity.context // PAGE_SIZE) * PAGE_SIZE
    cached = (needs.cached_layers["full"], 2, slots, model.full_heads.kv_heads)
    window_slots = capacity.window_pages * PAGE_SIZE or slots
    windowed = (needs.cached_layers["window"], 2, window_slots, model.sliding_heads.kv_heads)
    has_side = model.recurrent or capacity.window_pages
    cache_dtype = torch.float8_e4m3fn if model.fp8_cache else dtype
    head_dim = max(each.head_dim for each in model.head_shapes.values())
    routes = recurrent = staging = None
    chosen = model.experts.chosen if model.experts else 1
    if model.experts:
        count = model.experts.count
        routes = Routes(integers(count).zero_(), integers(count, tokens), floats(tokens, chosen))
    if shape := model.recurrent:
        size, held = shape.head_dim, (needs.cached_layers["recurrent"], capacity.states)
        histories = empty(*held, TAPS - 1, shape.mixed_heads * size)
        recurrent = RecurrentStates(histories, floats(*held, shape.value_heads, size, size))
    if model.quantisation.stages_inputs:
        # An expert's second projection has a row of inputs for each of a token's experts.
        widths = [each.matrix.in_features for each in needs.projections]
        widths += [chosen * model.experts.intermediate_size] if model.experts else []
        room = tokens * max(widths) * dtype.itemsize
        staging = Staging(empty(room, of=torch.uint8), floats(tokens * chosen))
    return Buffers(
        table=integers(step_table.most_words(tokens, capacity.partials)),
        cache=Cache(
            keys_and_values=empty(*cached, model.full_heads.head_dim, of=cache_dtype),
            slot_tokens=integers(slots),
            slot_table=integers(capacity.rows, whole_pages),
            next_tokens=integers(capacity.rows, DRAWN_POSITIONS),
            scales=floats(*cached) if model.fp8_cache else None,
            side_table=integers(capacity.rows, whole_pages) if has_side else None,
            window_keys_and_values=empty(*windowed, model.sliding_heads.head_dim, of=cache_dtype),
            window_scales=floats(*windowed) if model.fp8_cache else None,
            recurrent=recurrent,
        ),
        scratch=Scratch(
            buffers={
                name: empty(tokens, *each.shape, of=each.dtype)
                for name, each in needs.claims.items()
            },
            partials=Partials(
                floats(capacity.partials, model.heads, head_dim),
                floats(capacity.partials, model.heads, 2),
            ),
            staging=staging,
            routes=routes,
        ),
        sampling=SamplingBuffers(
            table=integers(draw_table.most_words(draws, vocab)),
            logits=floats(2 * draws, vocab),
            counts=integers(draws, vocab).zero_(),
            chunk_sums=floats(draws, chunks),
            leaders=integers(draws, chunks, 2),
            outcomes=integers(draws, words(OUTCOME)),
            entries=integers(most_entries(tokens, capacity.rows), words(ENTRY)),
            shortlists=integers(TOP_K_PROGRAMS * draws, mask_words(vocab)),
        ),
    )


def total_bytes(value: Any) -> int:
    """The size of every tensor in a nest of dataclasses, tuples and dicts."""
    if value is None or isinstance(value, bool):
        return 0
    if isinstance(value, Tensor):
        return value.nbytes
    parts = vars(value) if dataclasses.is_dataclass(value) else value
    return sum(map(total_bytes, parts.values() if isinstance(parts, dict) else parts))
