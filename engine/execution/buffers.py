"""Allocates all the memory that steps will ever use. On the meta device it gives the budget."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prong.engine.execution import step_table
from prong.engine.models.decoder import Activations, Cache
from prong.engine.models.description import ModelDescription
from prong.engine.models.mixture import Mixture
from prong.engine.plan import PAGE_SIZE
from prong.engine.sampling import draw_table
from prong.engine.sampling.lanes import most_entries
from prong.engine.sampling.sampler import SamplingBuffers
from prong.kernels.attention import Partials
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
    cached = (model.layers, 2, slots, model.kv_heads)
    cache_dtype = torch.float8_e4m3fn if model.fp8_cache else dtype
    mixture, inner, chosen, expert_inner = None, model.intermediate_size, 1, 0
    if experts := model.experts:
        chosen, expert_inner = experts.chosen, experts.intermediate_size
        inner = inner if len(experts.layers) < model.layers else 0
        counts = integers(experts.count).zero_()
        mixture = Mixture(
            routes=Routes(counts, integers(experts.count, tokens), floats(tokens, chosen)),
            logits=floats(tokens, experts.count),
            gated=empty(tokens, chosen, expert_inner),
            results=empty(tokens, chosen, model.hidden_size),
        )
    staging = None
    if model.quantisation.stages_inputs:
        deepest = max(model.hidden_size, inner, chosen * expert_inner, model.heads * model.head_dim)
        room = tokens * deepest * dtype.itemsize
        staging = Staging(empty(room, of=torch.uint8), floats(tokens * chosen))
    return Buffers(
        table=integers(step_table.most_words(tokens, capacity.partials)),
        cache=Cache(
            keys_and_values=empty(*cached, model.head_dim, of=cache_dtype),
            slot_tokens=integers(slots),
            slot_table=integers(capacity.rows, whole_pages),
            next_tokens=integers(capacity.rows),
            scales=floats(*cached) if model.fp8_cache else None,
        ),
        activations=Activations(
            hidden=empty(tokens, model.hidden_size),
            normed=empty(tokens, model.hidden_size),
            qkv=empty(tokens, model.heads + 2 * model.kv_heads, model.head_dim),
            attended=empty(tokens, model.heads, model.head_dim),
            gated=empty(tokens, inner),
            partials=Partials(
                floats(capacity.partials, model.heads, model.head_dim),
                floats(capacity.partials, model.heads, 2),
            ),
            staging=staging,
            mixture=mixture,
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
