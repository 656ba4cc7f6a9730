"""Activations of the form x * sigmoid(x * (slope + bend * x**2)), so that one kernel serves all."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Activation(NamedTuple):
    """The two coefficients that make that form a given activation."""

    slope: float
    bend: float


SILU = Activation(1.0, 0.0)
# In its tanh form.
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@triton.jit
def activate(x, slope, bend):
    return x * tl.sigmoid(x * (slope + bend * x * x))


def activate_in_torch(x: Tensor, activation: Activation) -> Tensor:
    if activation == SILU:
        return torch.nn.functional.silu(x)
    x = x.float()
    return x * (x * (activation.slope + activation.bend * x * x)).sigmoid()
