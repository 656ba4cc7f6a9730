"""What a hybrid's recurrent layers have in place of attention."""

from functools import partial

import torch
from torch import Tensor

from prong.kernels.convolution import TAPS, Filters, Projected, convolve
from prong.kernels.delta_rule import delta_rule
from prong.kernels.gates import gated_norm
from prong.kernels.matrix import Matrix

from ..config.recurrent import RecurrentConfig
from ..weights.allocator import Projection
from ..weights.matrices import unquantised_fills
from .part import Builder
from .stream import ResidualStream


class GatedDeltaNet:
    """A short convolution and the gated delta rule, with a state of fixed size for a sequence."""

    def __init__(self, layer: Builder, shape: RecurrentConfig) -> None:
        model, own, float32 = layer.model, layer.under("linear_attn"), torch.float32
        keys, values, size = shape.key_heads, shape.value_heads, shape.head_dim
        hidden, grouped = model.hidden_size, model.traits.grouped_projections
        modules = {"in_proj_qkv": shape.mixed_heads * size, "in_proj_z": values * size}

        self.norm = layer.norm("input_layernorm")
        stacked = {"in_proj_qkvz": sum(modules.values())}
        self.qkvz = own.projection(stacked if grouped else modules, hidden)
        # Small and sensitive, so never held quantised.
        self.rates = torch.empty(2 * values, hidden, dtype=own.dtype, device=own.device)
        names = [f"{own.prefix}in_proj_{name}" for name in (("ba",) if grouped else ("b", "a"))]
        rows = dict.fromkeys(names, 2 * values // len(names))
        self._to_rates = Projection(Matrix(self.rates), None, rows)
        own.projections.append(self._to_rates)
        for module, part in zip(names, self.rates.chunk(len(names)), strict=True):
            own.sources.append(partial(unquantised_fills, model.quantisation, module, part))
        self.filters = Filters(
            own.tensor("conv1d.weight", shape.mixed_heads * size, 1, TAPS),
            own.tensor("A_log", values, of=float32),
            own.tensor("dt_bias", values, of=float32),
        )
        self.head_norm = own.tensor("norm.weight", size, of=float32)
        self.output = own.projection({"out_proj": hidden}, values * size)

        self._place = layer.cache_place("recurrent")
        self._buffers = (
            layer.scratch("projected", shape.mixed_heads + values, size),
            layer.scratch("rates", 2 * values),
            layer.scratch("mixed", shape.mixed_heads, size, of=float32),
            layer.scratch("factors", values, 2, of=float32),
            layer.scratch("recurred", values, size),
        )
        self._head_places, self._rate_places = (
            _places(counts, keys if grouped else 1).to(layer.device)
            for counts in ((keys, keys, values, values), (values, values))
        )

    def forward(self, stream: ResidualStream) -> None:
        cache, table = stream.cache, stream.table
        assert cache.recurrent and cache.side_table is not None
        histories, states = cache.recurrent.layer(self._place)
        heads, rates, mixed, factors, out = (stream[each] for each in self._buffers)
        projected = Projected(heads, rates, self._head_places, self._rate_places)
        stream.project_normed(heads.flatten(1), self.norm, self.qkvz)
        stream.project(rates, stream.normed, self._to_rates)
        convolve(mixed, factors, projected, self.filters, histories, cache.side_table, table)
        delta_rule(mixed, factors, states, cache.side_table, table)
        gated_norm(out, mixed, projected, self.head_norm, table, stream.model.norm_eps)
        stream.add(out.flatten(1), self.output, None)


def _places(counts: tuple[int, ...], groups: int) -> Tensor:
    """Where the heads lie, kind by kind, in a projection whose every group has some of each."""
    stored = torch.arange(sum(counts), dtype=torch.int32, device="cpu").view(groups, -1)
    kinds = stored.split([count // groups for count in counts], 1)
    return torch.cat([kind.flatten() for kind in kinds])
