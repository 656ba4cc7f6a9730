"""The device's side of a step, for a transformers model. It captures no graphs."""

import itertools
from typing import cast

import torch
from torch import nn

from prong.engine.device.graphs import Graphs
from prong.engine.device.transfer import upload
from prong.engine.execution.buffers import Capacity, allocate_buffers
from prong.engine.execution.runner import Runner
from prong.engine.execution.step_table import tile_sizes, write_step_table
from prong.engine.fallback.decoder import PackedDecoder
from prong.engine.fallback.probe import AttentionLayout
from prong.engine.models.config.description import ModelDescription
from prong.engine.models.decoder import Decoder
from prong.engine.plan import ForwardPlan
from prong.engine.sampling.sampler import Sampler


class FallbackRunner(Runner):
    def __init__(
        self,
        model: nn.Module,
        layout: AttentionLayout,
        description: ModelDescription,
        capacity: Capacity,
        dtype: torch.dtype,
    ) -> None:
        self.capacity, self.device = capacity, next(model.parameters()).device
        buffers = allocate_buffers(description, capacity, dtype, self.device)
        self.packed = PackedDecoder(model, layout, buffers, capacity)
        # Filling rows and sampling use only its `cache` and `score`.
        self.decoder = cast(Decoder, self.packed)
        self.sampler = Sampler(self.decoder, buffers.sampling, Graphs(None))
        self._table = buffers.table
        self._tiles = tile_sizes(description)
        self._stamps = itertools.count()

    def load_kernels(self) -> None:
        """No variant that a forward pass launches depends on the number of tokens."""
        plan = ForwardPlan(pages=[0])
        plan.add_span(row=0, start=0, tokens=[0])
        self.forward(plan)
        self.sampler.load_kernels()

    def abandon_step(self) -> None:
        """transformers keeps nothing from one step to the next."""

    def forward(self, plan: ForwardPlan) -> None:
        for fill in plan.fills:
            self._fill(fill)
        if plan.token_ids:
            capacity, stamp = self.capacity, next(self._stamps)
            table = write_step_table(plan, self._tiles, capacity.segment, capacity.partials, stamp)
            upload(table, self._table)
            self.packed.forward(len(plan.token_ids))
