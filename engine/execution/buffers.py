"""Allocates all the memory that steps will ever use. On the meta device it gives the budget."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prong.engine.execution import step_table
from prong.engine.models.config.description import ModelDescription
from prong.engine.models.decoder import Cache, RecurrentStates
from prong.engine.models.layers.experts import Mixture
from prong.engine.models.layers.recurrent import Recurrence
from prong.engine.models.layers.stream import Activations
from prong.engine.models.weights.modules import inner_size
from prong.engine.models.weights.recurrent import places
from prong.engine.plan import PAGE_SIZE
from prong.engine.sampling import draw_table
from prong.engine.sampling.lanes import most_entries
from prong.engine.sampling.sampler import SamplingBuffers
from prong.kernels.attention import Partials
from prong.kernels.convolution import TAPS
from prong.kernels.normaliser import CHUNK
from prong.kernels.operands import Staging
from prong.kernels.routing import Routes
from prong.kernels.tables import ENTRY, OUTCOME, words


@dataclass(frozen=True)
class Capacity:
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
    table: Tensor
    cache: Cache
    activations: Activations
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

    tokens, slots, vocab = capacity.tokens, capacity.pages * PAGE_SIZE, model.vocab_size
    draws, chunks = min(capacity.draws, tokens), -(-vocab // CHUNK)
    whole_pages = -(-capacity.context // PAGE_SIZE) * PAGE_SIZE
    cached = (model.cached_layers(False), 2, slots, model.full_heads.kv_heads)
    window_slots = capacity.window_pages * PAGE_SIZE or slots
    windowed = (model.cached_layers(True), 2, window_slots, model.sliding_heads.kv_heads)
    has_side = model.recurrent or capacity.window_pages
    cache_dtype = torch.float8_e4m3fn if model.fp8_cache else dtype
    inner = max(model.layer_input_size, *(inner_size(model, each) for each in range(model.layers)))
    mixture, chosen, expert_inner = None, 1, 0
    if experts := model.experts:
        chosen, expert_inner = experts.chosen, experts.intermediate_size
        counts = integers(experts.count).zero_()
        mixture = Mixture(
            routes=Routes(counts, integers(experts.count, tokens), floats(tokens, chosen)),
            logits=floats(tokens, experts.count),
            gated=empty(tokens, chosen, expert_inner),
            results=empty(tokens, chosen, model.hidden_size),
        )
    head_dim = max(each.head_dim for each in model.head_shapes.values())
    qkv_heads = model.heads + max(
        -(-2 * each.kv_heads * each.head_dim // head_dim) for each in model.head_shapes.values()
    )
    mixed_width, projected_width = model.heads * head_dim, 0
    if model.output_gate or model.shared_cache_layers or model.full_heads.keys_are_values:
        projected_width = (qkv_heads + model.heads * model.output_gate) * head_dim
    recurrence = recurrent = None
    if shape := model.recurrent:
        heads, size, held = shape.value_heads, shape.head_dim, (len(shape.layers), capacity.states)
        mixed_width = max(mixed_width, heads * size)
        projected_width = max(projected_width, shape.projected_heads * size)
        recurrence = Recurrence(
            rates=empty(tokens, 2 * heads),
            mixed=floats(tokens, shape.mixed_heads, size),
            factors=floats(tokens, heads, 2),
            out=empty(tokens, heads, size),
            places=places(shape, device),
        )
        recurrent = RecurrentStates(
            empty(*held, TAPS - 1, shape.mixed_heads * size), floats(*held, heads, size, size)
        )
    staging = None
    if model.quantisation.stages_inputs:
        deepest = max(model.hidden_size, inner, chosen * expert_inner, mixed_width)
        room = tokens * deepest * dtype.itemsize
        staging = Staging(empty(room, of=torch.uint8), floats(tokens * chosen))
    return Buffers(
        table=integers(step_table.most_words(tokens, capacity.partials)),
        cache=Cache(
            keys_and_values=empty(*cached, model.full_heads.head_dim, of=cache_dtype),
            slot_tokens=integers(slots),
            slot_table=integers(capacity.rows, whole_pages),
            next_tokens=integers(capacity.rows),
            scales=floats(*cached) if model.fp8_cache else None,
            side_table=integers(capacity.rows, whole_pages) if has_side else None,
            window_keys_and_values=empty(*windowed, model.sliding_heads.head_dim, of=cache_dtype),
            window_scales=floats(*windowed) if model.fp8_cache else None,
            recurrent=recurrent,
        ),
        activations=Activations(
            hidden=empty(tokens, model.hidden_size),
            normed=empty(tokens, model.hidden_size),
            qkv=empty(tokens, qkv_heads, head_dim),
            attended=empty(tokens, model.heads, head_dim),
            gated=empty(tokens, inner),
            projected=empty(tokens, projected_width),
            branch=empty(tokens, model.hidden_size * model.branch_norms),
            layer_inputs=empty(tokens, model.layers * model.layer_input_size),
            partials=Partials(
                floats(capacity.partials, model.heads, head_dim),
                floats(capacity.partials, model.heads, 2),
            ),
            staging=staging,
            mixture=mixture,
            recurrence=recurrence,
        ),
        sampling=SamplingBuffers(
            table=integers(draw_table.most_words(draws, vocab)),
            logits=floats(2 * draws, vocab),
            counts=integers(draws, vocab).zero_(),
            chunk_sums=floats(draws, chunks),
            leaders=integers(draws, chunks, 2),
            outcomes=integers(draws, words(OUTCOME)),
            entries=integers(most_entries(tokens, capacity.rows), words(ENTRY)),
        ),
    )


def total_bytes(value: Any) -> int:
    if value is None:
        return 0
    if isinstance(value, Tensor):
        return value.nbytes
    parts = vars(value).values() if dataclasses.is_dataclass(value) else value
    return sum(map(total_bytes, parts))
