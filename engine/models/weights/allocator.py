"""Allocates weights by their names in a checkpoint, and remembers how each will be filled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from prong.kernels.matrix import Matrix

from ...checkpoint.tensors import Checkpoint, Fill
from ..config.description import ModelDescription
from .matrices import Modules, allocate_matrix, matrix_fills, scheme_of


@dataclass(frozen=True)
class Projection:
    """A matrix, its bias, and the checkpoint's modules whose rows they stack, in order.

    Experts' tensors have a first dimension that counts them, and `modules` are the first one's.
    """

    matrix: Matrix
    bias: Tensor | None
    modules: Modules


@dataclass(frozen=True)
class WeightAllocator:
    """Gives empty weights, named from `prefix` on. Its lists are shared with those `under` it."""

    model: ModelDescription
    dtype: torch.dtype
    device: torch.device | str
    prefix: str = ""
    tensors: list[Tensor] = field(default_factory=list)
    projections: list[Projection] = field(default_factory=list)
    # Each finds some of the weights in a checkpoint.
    sources: list[Callable[[Checkpoint], Iterable[Fill]]] = field(default_factory=list)

    def under(self, module: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def empty(self, *shape: int, of: torch.dtype | None = None) -> Tensor:
        """A weight for which the caller adds a source."""
        self.tensors.append(torch.empty(shape, dtype=of or self.dtype, device=self.device))
        return self.tensors[-1]

    def tensor(self, name: str, *shape: int, of: torch.dtype | None = None) -> Tensor:
        """A weight that is never quantised."""
        target = self.empty(*shape, of=of)
        self._copy(self.prefix + name, target)
        return target

    def norm(self, module: str, width: int = 0) -> Tensor:
        """A norm's scale, by default for the hidden states."""
        return self.tensor(f"{module}.weight", width or self.model.hidden_size)

    def projection(self, modules: Modules, in_features: int, biased: bool = False) -> Projection:
        """The modules' rows in one matrix, in the format in which the checkpoint has them."""
        modules = {self.prefix + module: rows for module, rows in modules.items()}
        scheme, rows = scheme_of(self.model.quantisation, modules), list(modules.values())
        matrix = allocate_matrix(scheme, modules, in_features, self.dtype, self.device)
        self.sources.append(partial(matrix_fills, scheme, modules, matrix))
        bias = self.empty(sum(rows)) if biased else None
        if bias is not None:
            for module, part in zip(modules, bias.split(rows), strict=True):
                self._copy(f"{module}.bias", part)
        self.projections.append(Projection(matrix, bias, modules))
        return self.projections[-1]

    @property
    def nbytes(self) -> int:
        matrices = [tensor for each in self.projections for tensor in each.matrix.tensors]
        return sum(tensor.nbytes for tensor in self.tensors + matrices)

    def _copy(self, name: str, target: Tensor) -> None:
        self.sources.append(lambda checkpoint: [(checkpoint.find(name), target)])
