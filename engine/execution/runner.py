"""The device's side of a step. A step's calls only queue work."""

from functools import cached_property
from typing import Protocol, get_args

import numpy as np
import torch

from prong.kernels.attention_tiles import Height, heights_for

from ..device.graphs import Capture, Graphs, bucket, buckets
from ..device.transfer import Uploader, clear_table, to_device
from ..models.config.description import ModelDescription
from ..models.decoder import Decoder
from ..models.network import Network
from ..plan import EMPTY_STATE, PAGE_SIZE, DrawPlan, ForwardPlan, RowFill, SamplerConfig, StateSlots
from ..sampling.sampler import Sampler
from .buffers import Buffers, allocate_buffers
from .capacity import Capacity
from .step_table import StepTables, tile_sizes


class Runner(Protocol):
    """A model on its device, as the engine sees it."""

    capacity: Capacity
    device: torch.device
    sampler: Sampler

    def forward(self, plan: ForwardPlan) -> None:
        """Queues a step's forward pass, whose tokens the sampler can then draw from."""

    def abandon_step(self) -> None:
        """Clears what a step that broke off has left behind."""


class PlanUploader:
    """Brings forward plans to the device, into the step's table and the rows' tables of slots."""

    def __init__(self, model: ModelDescription, capacity: Capacity, buffers: Buffers) -> None:
        self._table, self._cache = buffers.table, buffers.cache
        self._upload = Uploader(buffers.table)
        self._capacity, self._hidden = capacity, buffers.scratch.buffers["hidden"]
        self._tiles = {height: tile_sizes(model, height) for height in get_args(Height)}

    @property
    def heights(self) -> list[Height]:
        return heights_for(self._hidden, self._cache.keys_and_values)

    @cached_property
    def _tables(self) -> StepTables:
        """Made late, since asking Triton for the card must wait until its cache is set up."""
        tiles = {height: self._tiles[height] for height in self.heights}
        capacity = self._capacity
        return StepTables(tiles, capacity.segment, capacity.partials, self._cache.window_stride)

    def upload(self, plan: ForwardPlan) -> Height:
        """Returns the height of the tile that the step's attention must take."""
        for fill in plan.fills:
            self._fill(fill)
        if not plan.token_ids:
            return "usual"
        table, height = self._tables.write(plan)
        self._upload(table)
        return height

    def _fill(self, fill: RowFill) -> None:
        cache, device = self._cache, self._table.device
        rows = to_device(np.array(fill.rows, np.int64), device)
        for table, pages, stride in (
            (cache.slot_table, fill.pages, PAGE_SIZE),
            (cache.side_table, fill.window_pages, cache.window_stride),
        ):
            if table is not None and pages:
                slots = np.add.outer(np.array(pages) * stride, np.arange(PAGE_SIZE)).ravel()
                values = to_device(slots.astype(np.int32), device).expand(len(rows), -1)
                table[:, : len(slots)].index_copy_(0, rows, values)


class DecoderRunner:
    """The runner of Prong's own families. With `capture`, steps replay as CUDA graphs."""

    def __init__(self, network: Network, capacity: Capacity, capture: Capture | None) -> None:
        model, dtype = network.builder.model, network.embedding.dtype
        self.capacity, self.device = capacity, network.embedding.device
        buffers = allocate_buffers(model, capacity, dtype, self.device)
        self.decoder = Decoder(
            network, buffers.cache, buffers.scratch, capacity.context, capacity.segment
        )
        self._table, self._graphs = buffers.table, Graphs(capture)
        self._uploader = PlanUploader(model, capacity, buffers)
        self.sampler = Sampler(self.decoder, buffers.sampling, self._graphs)

    def load_kernels(self) -> None:
        """Launches every variant on an empty table, so that no job waits for a compile."""
        clear_table(self._table)
        distinct = {layer.variant: layer for layer in self.decoder.network.layers}
        # A height has the same kernel at every size.
        sizes, heights = buckets(self.capacity.tokens), self._uploader.heights
        for at in range(max(len(sizes), len(heights))):
            tokens, height = sizes[at % len(sizes)], heights[at % len(heights)]
            self.decoder.forward(self._table, tokens, height, distinct.values())
        self.sampler.load_kernels()

    def forward(self, plan: ForwardPlan) -> None:
        height = self._uploader.upload(plan)
        if plan.token_ids:
            tokens = bucket(len(plan.token_ids), self.capacity.tokens)
            self._graphs.run(
                ("forward", tokens, height),
                lambda: self.decoder.forward(self._table, tokens, height),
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
