"""The device's side of a step, for a transformers model. It captures no graphs."""

import torch
from torch import nn

from ..device.graphs import Graphs
from ..execution.buffers import allocate_buffers
from ..execution.capacity import Capacity
from ..execution.plan_uploader import PlanUploader
from ..models.config.description import ModelDescription
from ..plan import ForwardPlan
from ..sampling.sampler import Sampler
from ..scheduling.adapter_slots import AdapterSlots
from .decoder import PackedDecoder
from .probe import AttentionLayout


class FallbackRunner:
    """The runner of a transformers model. `description` is its stand-in."""

    adapter_slots: AdapterSlots | None = None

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
        self.decoder = PackedDecoder(model, layout, buffers, capacity)
        self.sampler = Sampler(self.decoder, buffers.sampling, Graphs(None))
        self._uploader = PlanUploader(description, capacity, buffers)

    def load_kernels(self) -> None:
        """Launches every variant. One token does it, since none depends on their number."""
        plan = ForwardPlan(pages=[0])
        plan.add_span(row=0, start=0, tokens=[0])
        self._uploader.upload(plan)
        for height in self._uploader.heights:
            self.decoder.forward(1, height)
        self.sampler.load_kernels()

    def abandon_step(self) -> None:
        """transformers keeps nothing from one step to the next."""

    def forward(self, plan: ForwardPlan) -> None:
        height = self._uploader.upload(plan)
        if plan.token_ids:
            self.decoder.forward(len(plan.token_ids), height)
