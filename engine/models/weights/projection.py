"""A linear layer's weights."""

from dataclasses import dataclass

from torch import Tensor

from prong.kernels.matrix import Matrix

from .matrices import Modules


@dataclass(frozen=True)
class Projection:
    """A matrix, its bias, and the checkpoint's modules whose rows they stack, in order.

    Experts' tensors have a first dimension that counts them, and `modules` are the first one's.
    """

    matrix: Matrix
    bias: Tensor | None
    modules: Modules
