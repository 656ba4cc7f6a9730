"""The device's side of a step. A step's calls only queue work."""

import itertools

import numpy as np

from prong.engine.device.graphs import Capture, Graphs, bucket, buckets
from prong.engine.device.transfer import to_device, upload
from prong.engine.execution.buffers import Capacity, allocate_buffers
from prong.engine.execution.step_table import tile_sizes, write_step_table
from prong.engine.models.config.description import ModelDescription
from prong.engine.models.decoder import Decoder
from prong.engine.models.layers.rope import rope_table
from prong.engine.models.weights.model import Weights
from prong.engine.plan import EMPTY_STATE, PAGE_SIZE, DrawPlan, ForwardPlan, RowFill, Rule
from prong.engine.sampling.sampler import Sampler
from prong.kernels.tables import HEADER_WORDS


class Runner:
    def __init__(
        self, model: ModelDescription, weights: Weights, capacity: Capacity, capture: Capture | None
    ) -> None:
        self.capacity = capacity
        self.device = weights.embedding.device
        buffers = allocate_buffers(model, capacity, weights.embedding.dtype, self.device)
        shapes = model.head_shapes
        tables = {
            shape: rope_table(shape, capacity.context).to(self.device)
            for shape in {*shapes.values()}
        }
        angles = {window: tables[shape] for window, shape in shapes.items()}
        self.decoder = Decoder(
            model, weights, angles, buffers.cache, buffers.activations, capacity.segment
        )
        self._table = buffers.table
        self._graphs = Graphs(capture)
        self.sampler = Sampler(self.decoder, buffers.sampling, self._graphs)
        self._tiles = tile_sizes(model)
        self._stamps = itertools.count()

    def load_kernels(self) -> None:
        """Launches every variant on an empty table, so that no job waits for a compile."""
        self._table[:HEADER_WORDS] = 0
        decoder = self.decoder.with_distinct_layers()
        for tokens in buckets(self.capacity.tokens):
            decoder.forward(self._table, tokens)
        self.sampler.load_kernels()

    def warm_up(self) -> None:
        """Draws one token and waits for it, so that a faulty GPU fails the start and not a job."""
        capacity, pages = self.capacity, [0]
        window_pages = pages if capacity.window_pages else []
        side = [EMPTY_STATE, 0, 0, 0] if capacity.states else window_pages
        forward = ForwardPlan(pages=pages, fills=[RowFill([0], pages, window_pages)], side=side)
        forward.add_span(row=0, start=0, tokens=[0])
        self.forward(forward)
        draws = DrawPlan()
        draws.add_draw(Rule(), hidden=0, row=0, length=1)
        self.sampler.launch(draws).result()

    def forward(self, plan: ForwardPlan) -> None:
        for fill in plan.fills:
            self._fill(fill)
        if not plan.token_ids:
            return
        capacity, stamp = self.capacity, next(self._stamps)
        recurrent = self.decoder.cache.recurrent is not None
        table = write_step_table(
            plan, self._tiles, capacity.segment, capacity.partials, stamp, recurrent
        )
        upload(table, self._table)
        tokens = bucket(len(plan.token_ids), capacity.tokens)
        self._graphs.run(("forward", tokens), lambda: self.decoder.forward(self._table, tokens))

    def abandon_step(self) -> None:
        """A step that broke off may have left tokens on its experts' lists."""
        if mixture := self.decoder.activations.mixture:
            mixture.routes.counts.zero_()

    def _fill(self, fill: RowFill) -> None:
        cache, rows = self.decoder.cache, to_device(np.array(fill.rows, np.int64), self.device)
        for table, pages in ((cache.slot_table, fill.pages), (cache.side_table, fill.window_pages)):
            if table is not None and pages:
                slots = np.add.outer(np.array(pages) * PAGE_SIZE, np.arange(PAGE_SIZE)).ravel()
                values = to_device(slots.astype(np.int32), self.device).expand(len(rows), -1)
                table[:, : len(slots)].index_copy_(0, rows, values)
