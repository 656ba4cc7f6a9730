"""Allocates all the memory that steps will ever use. On the meta device it gives the budget."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prong.kernels.attention import Partials
from prong.kernels.normaliser import CHUNK
from prong.kernels.operands import Staging
from prong.kernels.routing import Routes
from prong.kernels.tables import ENTRY, OUTCOME, words

from ..models.config.description import ModelDescription
from ..models.layers.memory import Cache, Scratch
from ..models.layers.part import Builder
from ..models.network import needs_of
from ..sampling import draw_table
from ..sampling.sampler import TOP_K_PROGRAMS, SamplingBuffers
from ..sampling.top_k_plan import most_entries
from ..token_mask import mask_words
from . import step_table
from .cache_layout import allocate_cache
from .capacity import Capacity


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
    def integers(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=device)

    def floats(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=device)

    tokens, vocab = capacity.tokens, model.vocab_size
    draws, chunks = min(capacity.draws, tokens), -(-vocab // CHUNK)
    return Buffers(
        table=integers(step_table.most_words(tokens, capacity.partials)),
        cache=allocate_cache(model, capacity, dtype, device),
        scratch=allocate_scratch(needs_of(model, dtype), tokens, capacity.partials, device),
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


def allocate_scratch(
    needs: Builder, tokens: int, partials: int, device: torch.device, longer: Mapping[str, int] = {}
) -> Scratch:
    """For steps of so many tokens. The claims that `longer` names have its number of rows."""
    model, dtype = needs.model, needs.dtype

    def empty(*shape: int, of: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=of, device=device)

    head_dim = max(each.head_dim for each in model.head_shapes.values())
    routes = staging = None
    chosen = model.experts.chosen if model.experts else 1
    if model.experts:
        count, integers = model.experts.count, partial(empty, of=torch.int32)
        routes = Routes(integers(count).zero_(), integers(count, tokens), empty(tokens, chosen))
    if model.quantisation.stages_inputs:
        # An expert's second projection has a row of inputs for each of a token's experts.
        widths = [each.matrix.in_features for each in needs.projections]
        widths += [chosen * model.experts.intermediate_size] if model.experts else []
        most = max([tokens, *longer.values()])
        staging = Staging(
            empty(most * max(widths) * dtype.itemsize, of=torch.uint8), empty(most * chosen)
        )
    buffers = {
        name: empty(longer.get(name, tokens), *each.shape, of=each.dtype)
        for name, each in needs.claims.items()
    }
    sums = Partials(empty(partials, model.heads, head_dim), empty(partials, model.heads, 2))
    return Scratch(buffers, sums, staging, routes)


def total_bytes(value: Any) -> int:
    """The memory of the tensors in a nest of dataclasses, tuples and dicts. Views add none."""
    return sum(storage.nbytes() for storage in {*_storages(value)})


def _storages(value: Any) -> Iterator[torch.UntypedStorage]:
    if isinstance(value, Tensor):
        yield value.untyped_storage()
    elif not (value is None or isinstance(value, int)):
        parts = vars(value) if dataclasses.is_dataclass(value) else value
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _storages(part)
