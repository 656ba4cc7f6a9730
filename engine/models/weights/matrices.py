"""Allocates a matrix in its checkpoint's format, and says how its stacked parts are filled."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from prong.engine.checkpoint.tensors import Fill, Read, Repack, StoredTensor, same_contents
from prong.engine.errors import StartupError
from prong.engine.models.config.quantisation import Quantisation, Scheme
from prong.engine.models.weights import repacking
from prong.kernels import mxfp4
from prong.kernels.matrix import QUARTER, RUN, Matrix

# The checkpoint's modules whose rows one matrix stacks, and how many rows each has.
Parts = Mapping[str, int]
Find = Callable[..., StoredTensor]


def scheme_of(quantisation: Quantisation, parts: Parts) -> Scheme | None:
    scheme, *others = {quantisation.scheme(module) for module in parts}
    if others:
        raise StartupError(
            f"{', '.join(parts)} are not quantised alike, which is not supported: "
            "use another checkpoint"
        )
    return scheme


def allocate_matrix(
    scheme: Scheme | None,
    parts: Parts,
    depth: int,
    dtype: torch.dtype,
    device: torch.device | str,
    stack: tuple[int, ...] = (),
) -> Matrix:
    def empty(*shape: int, of: torch.dtype = dtype) -> Tensor:
        return torch.empty(stack + shape, dtype=of, device=device)

    height = sum(parts.values())
    if scheme is None:
        return Matrix(empty(height, depth))
    group = min(scheme.group or depth, depth)
    if scheme.is_fp8:
        rows_each = math.gcd(scheme.block_rows, *parts.values())
        scales = empty(-(-depth // group), height // rows_each, of=torch.float32)
        return Matrix(empty(height, depth, of=torch.uint8), "fp8", scales, group)
    if depth % group or depth % 8:
        raise StartupError(
            f"{next(iter(parts))} has {depth} inputs, which groups of {max(scheme.group, 8)} "
            "do not divide: use another checkpoint"
        )
    values = empty(height, -(-depth // RUN.value) * QUARTER.value, of=torch.int16)
    if scheme.layout == "mxfp4":
        exponents = empty(-(-depth // RUN.value), height, RUN.value // mxfp4.GROUP, of=torch.uint8)
        return Matrix(values, "mxfp4", exponents, group, padding=-depth % RUN.value)
    order = empty(depth, of=torch.int32) if scheme.reordered else None
    return Matrix(values, "int4", empty(depth // group, height, 2), group, order)


def _split(matrix: Matrix, parts: Parts) -> Iterator[Matrix]:
    """Views of each part's rows."""
    heights = list(parts.values())
    for index, values in enumerate(matrix.values.split(heights)):
        scales = matrix.scales
        if scales is not None:
            rows_each = matrix.out_features // scales.shape[1]
            scales = scales.split([height // rows_each for height in heights], 1)[index]
        yield replace(matrix, values=values, scales=scales)


def matrix_fills(scheme: Scheme | None, parts: Parts, matrix: Matrix, find: Find) -> Iterator[Fill]:
    """`find` takes a tensor's name, and other names that it may have."""
    first_groups = None
    for module, part in zip(parts, _split(matrix, parts), strict=True):
        if scheme is None:
            yield find(f"{module}.weight"), part.values
        elif scheme.layout == "fp8_at_load":
            weight = find(f"{module}.weight").expect(part.values.shape)
            yield Repack(weight, part.values, partial(repacking.round_to_fp8, weight, part))
        elif scheme.layout == "fp8":
            weight = find(f"{module}.weight").expect(part.values.shape, torch.float8_e4m3fn)
            yield weight, part.values.view(torch.float8_e4m3fn)
            scales = find(f"{module}.weight_scale", f"{module}.weight_scale_inv")
            yield Repack(scales, part.values, repacking.fp8_scales(scales, scheme, part))
        else:
            stored = repacking.find_int4(module, scheme, part, find)
            first_groups = first_groups or stored.groups
            if stored.groups and first_groups and not same_contents(first_groups, stored.groups):
                raise StartupError(
                    f"{stored.groups.name} differs from {first_groups.name}, which is not "
                    "supported: use another checkpoint"
                )
            yield Repack(stored.codes, part.values, partial(repacking.int4, stored, scheme, part))


def unquantised_fill(scheme: Scheme | None, module: str, target: Tensor, find: Find) -> Fill:
    """For a small matrix that some quantisers round, and others skip without saying so."""
    stored = find(*(f"{module}.{name}" for name in ("weight", "qweight", "weight_packed")))
    if scheme is None or stored.is_float:
        return stored, target
    parts = {module: len(target)}
    matrix = allocate_matrix(scheme, parts, target.shape[1], target.dtype, target.device)
    fills = list(matrix_fills(scheme, parts, matrix, find))

    def run(read: Read) -> None:
        for fill in fills:
            if isinstance(fill, Repack):
                fill.run(read)
            else:
                fill[1].copy_(read(fill[0]))
        target.copy_(matrix.dequantised(target.dtype))

    return Repack(stored, target, run)
