"""Forward passes of a few layers of a model's shape, on random values and with no engine."""

import random
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.card.matmuls import randomise
from benchmarks.shapes import Shape
from benchmarks.synthetic_model import write_config
from prong.engine.device.graphs import Work, capture_cuda_graph
from prong.engine.execution.cache_layout import least_pool
from prong.engine.execution.capacity import Capacity
from prong.engine.execution.runner import DecoderRunner
from prong.engine.models.config.description import read_description
from prong.engine.models.network import Network
from prong.engine.plan import EMPTY_STATE, PAGE_SIZE, ForwardPlan, RowFill, StateSlots


class Step(NamedTuple):
    """Each of some sequences has that many positions in the cache, and computes that many more."""

    sequences: int
    cached: int
    tokens: int = 1

    @property
    def pages(self) -> int:
        """Of each sequence."""
        return -(-(self.cached + self.tokens) // PAGE_SIZE)

    def plan(self, capacity: Capacity) -> ForwardPlan:
        """Pages are at the start of the pool, and states at its end."""
        plan, ids = ForwardPlan(), random.Random(0)
        for row in range(self.sequences):
            pages = list(range(row * self.pages, (row + 1) * self.pages))
            plan.fills.append(RowFill([row], pages, []))
            plan.add_span(row, self.cached, ids.choices(range(1000), k=self.tokens), owner=row)
            plan.pages += pages[self.cached // PAGE_SIZE :]
            if capacity.has_states:
                plan.state_slots.append(StateSlots(EMPTY_STATE, capacity.blocks - 1 - row))
        return plan


def random_network(shape: Shape, layers: int) -> Network:
    with tempfile.TemporaryDirectory() as folder:
        write_config(replace(shape, layers=layers), Path(folder))
        network = Network(read_description(Path(folder)), torch.bfloat16, "cuda")
    for tensor in network.builder.tensors:
        tensor.normal_(*((0, 0.02) if tensor.dim() > 1 else (1, 0.1)))
    for projection in network.builder.projections:
        randomise(projection.matrix)
    return network


class Replayed:
    """One step as a graph, with the card's tuning as it was when this was made."""

    def __init__(self, network: Network, step: Step) -> None:
        capacity = Capacity(
            step.sequences * step.pages, step.sequences, step.pages * PAGE_SIZE,
            step.sequences * step.tokens, draws=1, partials=1024,
        )  # fmt: skip
        if (model := network.builder.model).recurrent:
            blocked = least_pool(model, network.embedding.dtype, capacity)
            capacity = blocked.holding(capacity.pages, step.sequences)

        def capture(work: Work) -> Work:
            self.replay = capture_cuda_graph(work)
            return self.replay

        self._runner, self._tokens = (
            DecoderRunner(network, capacity, capture),
            step.sequences * step.tokens,
        )
        torch.manual_seed(0)
        self._runner.decoder.cache.keys_and_values.normal_()
        for _ in ("eager", "captured"):
            self._runner.forward(step.plan(capacity))

    def hidden_states(self) -> Tensor:
        return self._runner.decoder.scratch.buffers["hidden"][: self._tokens]
