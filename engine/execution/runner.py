"""The device's side of a step. A step's calls only queue work."""

from typing import Protocol

import torch

from ..adapters.bank import AdapterBank
from ..device.graphs import Capture, Graphs, bucket, buckets
from ..device.transfer import clear_table
from ..models.decoder import Decoder, Insert
from ..models.network import Network
from ..plan import EMPTY_STATE, DrawPlan, ForwardPlan, RowFill, SamplerConfig, StateSlots
from ..sampling.sampler import Sampler
from ..scheduling.adapter_slots import AdapterSlots
from .buffers import allocate_buffers
from .capacity import Capacity
from .image_inputs import ImageInputs
from .plan_uploader import PlanUploader


class Runner(Protocol):
    """A model on its device, as the engine sees it."""

    capacity: Capacity
    device: torch.device
    sampler: Sampler
    adapter_slots: AdapterSlots | None

    def forward(self, plan: ForwardPlan) -> None:
        """Queues a step's forward pass, whose tokens the sampler can then draw from."""

    def abandon_step(self) -> None:
        """Clears what a step that broke off has left behind."""


class DecoderRunner:
    """The runner of Prong's own families. With `capture`, steps replay as CUDA graphs."""

    def __init__(
        self,
        network: Network,
        capacity: Capacity,
        capture: Capture | None,
        adapters: AdapterBank | None = None,
        takes_images: bool = False,
    ) -> None:
        model, dtype = network.builder.model, network.embedding.dtype
        self.capacity, self.device = capacity, network.embedding.device
        buffers = allocate_buffers(model, capacity, dtype, self.device)
        self.decoder = Decoder(
            network, buffers.cache, buffers.scratch, capacity.context, capacity.segment,
            spare_angles=capacity.prefill_tokens * takes_images,
        )  # fmt: skip
        self.adapters, self.adapter_slots = adapters, adapters.slots if adapters else None
        self._images = ImageInputs(self.decoder, capacity) if takes_images else None
        self.buffers, self._table, self.graphs = buffers, buffers.table, Graphs(capture)
        # They run in every step.
        self.inserts: list[Insert] = []
        self._uploader = PlanUploader(model, capacity, buffers)
        self.sampler = Sampler(self.decoder, buffers.sampling, self.graphs)

    def load_kernels(self) -> None:
        """Launches every variant on an empty table, so that no job waits for a compile."""
        clear_table(self._table)
        distinct = {layer.variant: layer for layer in self.decoder.network.layers}
        # A height has the same kernel at every size.
        sizes, heights = buckets(self.capacity.tokens), self._uploader.heights
        for at in range(max(len(sizes), len(heights))):
            tokens, height = sizes[at % len(sizes)], heights[at % len(heights)]
            self.decoder.forward(self._table, tokens, height, distinct.values())
            if self.adapters:
                self.decoder.forward(
                    self._table, tokens, height, distinct.values(), self.adapters.upload([])
                )
        if self._images:
            self._images.load_kernels()
        self.sampler.load_kernels()

    def forward(self, plan: ForwardPlan) -> None:
        height = self._uploader.upload(plan)
        if not plan.token_ids:
            return
        tokens = bucket(len(plan.token_ids), self.capacity.tokens)
        adapters = self.adapters.upload(plan.adapters) if self.adapters and plan.adapters else None
        inserts = self.inserts
        if self._images and plan.images and self._images.upload(plan.images):
            inserts = [self._images, *inserts]
        self.graphs.run(
            ("forward", tokens, height, adapters, len(inserts)),
            lambda: self.decoder.forward(self._table, tokens, height, None, adapters, inserts),
        )

    def abandon_step(self) -> None:
        # Tokens may be left on the experts' lists.
        if routes := self.decoder.scratch.routes:
            routes.counts.zero_()


def warm_up(runner: Runner) -> None:
    """Draws one token and waits for it, so that a faulty GPU fails the start and not a job."""
    # The page is in block 0.
    capacity, pages, block = runner.capacity, [0], 1
    window_pages = [block] if capacity.window else []
    forward = ForwardPlan(pages=pages, fills=[RowFill([0], pages, window_pages)])
    forward.window_pages = window_pages
    forward.state_slots = [StateSlots(EMPTY_STATE, block)] if capacity.has_states else []
    forward.add_span(row=0, start=0, tokens=[0])
    runner.forward(forward)
    draws = DrawPlan()
    draws.add_draw(SamplerConfig(), hidden=0, row=0, length=1)
    runner.sampler.launch(draws).result()
