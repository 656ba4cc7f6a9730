"""Brings forward plans to the device."""

from functools import cached_property
from typing import get_args

import numpy as np

from prong.kernels.attention_tiles import Height, heights_for

from ..device.transfer import Uploader, to_device
from ..models.config.description import ModelDescription
from ..plan import PAGE_SIZE, ForwardPlan, RowFill
from .buffers import Buffers
from .capacity import Capacity
from .image_tokens import ImageMarker
from .step_table import StepTables, tile_sizes


class PlanUploader:
    """Brings forward plans to the device, into the step's table and the rows' tables of slots."""

    def __init__(self, model: ModelDescription, capacity: Capacity, buffers: Buffers) -> None:
        self._table, self._cache = buffers.table, buffers.cache
        self._upload = Uploader(buffers.table)
        self._capacity, self._hidden = capacity, buffers.scratch.buffers["hidden"]
        self._tiles = {height: tile_sizes(model, height) for height in get_args(Height)}
        self._images = ImageMarker(model.images, capacity.context)

    @property
    def heights(self) -> list[Height]:
        heights = heights_for(self._hidden, self._cache.keys_and_values)
        return [*heights, "two-way"] if self._images.reading.is_bidirectional else heights

    @cached_property
    def _tables(self) -> StepTables:
        """Made late, since asking Triton for the card must wait until its cache is set up."""
        tiles = {height: self._tiles[height] for height in self.heights}
        capacity, stride = self._capacity, self._cache.window_stride
        return StepTables(tiles, capacity.segment, capacity.partials, stride, self._images)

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
