"""What a Gated DeltaNet layer has besides its two large matrices, and where it all comes from."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from prong.engine.checkpoint.tensors import Fill
from prong.engine.models.config.description import ModelDescription
from prong.engine.models.config.recurrent import RecurrentConfig
from prong.engine.models.weights.matrices import Find, Parts, unquantised_fill
from prong.kernels.convolution import TAPS, Filters


@dataclass
class RecurrentWeights:
    # Small and sensitive, so never held quantised.
    rates: Tensor
    filters: Filters
    norm: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [self.rates, *self.filters, self.norm]


def recurrent_modules(shape: RecurrentConfig, hidden: int) -> dict[str, Parts]:
    """The modules that take the place of attention's."""
    size = shape.head_dim
    inputs = {"in_proj_qkv": shape.mixed_heads * size, "in_proj_z": shape.value_heads * size}
    if shape.grouped:
        inputs = {"in_proj_qkvz": sum(inputs.values())}
    return {
        "qkv": {f"linear_attn.{name}": rows for name, rows in inputs.items()},
        "output": {"linear_attn.out_proj": hidden},
    }


def places(shape: RecurrentConfig, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each head lies in the large projection, and in the one of rates."""

    def of_kinds(*counts: int) -> Tensor:
        groups = shape.key_heads if shape.grouped else 1
        stored = torch.arange(sum(counts), dtype=torch.int32, device="cpu").view(groups, -1)
        kinds = stored.split([count // groups for count in counts], 1)
        return torch.cat([kind.flatten() for kind in kinds]).to(device)

    keys, values = shape.key_heads, shape.value_heads
    return of_kinds(keys, keys, values, values), of_kinds(values, values)


def allocate_recurrent(
    shape: RecurrentConfig, hidden: int, dtype: torch.dtype, device: torch.device | str
) -> RecurrentWeights:
    def empty(*sizes: int, of: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(sizes, dtype=of, device=device)

    taps = empty(shape.mixed_heads * shape.head_dim, 1, TAPS, of=dtype)
    return RecurrentWeights(
        rates=empty(2 * shape.value_heads, hidden, of=dtype),
        filters=Filters(taps, empty(shape.value_heads), empty(shape.value_heads)),
        norm=empty(shape.head_dim),
    )


def recurrent_fills(
    model: ModelDescription, layer: str, weights: RecurrentWeights, find: Find
) -> Iterator[Fill]:
    assert model.recurrent
    for name, target in zip(
        ("conv1d.weight", "A_log", "dt_bias", "norm.weight"),
        (*weights.filters, weights.norm),
        strict=True,
    ):
        yield find(f"{layer}.linear_attn.{name}"), target
    names = ("ba",) if model.recurrent.grouped else ("b", "a")
    for name, target in zip(names, weights.rates.chunk(len(names)), strict=True):
        module = f"{layer}.linear_attn.in_proj_{name}"
        yield unquantised_fill(model.quantisation.scheme(module), module, target, find)
