"""Allocates a matrix in its checkpoint's format, and says how its stacked parts are filled."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from prong.kernels.matrix import QUARTER, RUN, Matrix

from ...checkpoint.tensors import Checkpoint, Fill, Read, Repack, same_contents
from ...errors import StartupError
from ..config.quantisation import Quantisation, Scheme
from . import repacking

# The checkpoint's modules whose rows one matrix stacks, and how many rows each has.
Modules = Mapping[str, int]


def scheme_of(quantisation: Quantisation, modules: Modules) -> Scheme | None:
    """The scheme that the modules share, or None if they are not quantised."""
    scheme, *others = {quantisation.scheme(module) for module in modules}
    if others:
        raise StartupError(
            f"{', '.join(modules)} are not quantised alike, which is not supported: "
            "use another checkpoint"
        )
    return scheme


def allocate_matrix(
    scheme: Scheme | None,
    modules: Modules,
    in_features: int,
    dtype: torch.dtype,
    device: torch.device | str,
    stack: tuple[int, ...] = (),
) -> Matrix:
    """An empty matrix for the modules' rows. `stack` is any leading dimension, for experts."""

    def empty(*shape: int, of: torch.dtype = dtype) -> Tensor:
        return torch.empty(stack + shape, dtype=of, device=device)

    height = sum(modules.values())
    if scheme is None:
        return Matrix(empty(height, in_features))
    group = min(scheme.group or in_features, in_features)
    if scheme.is_fp8:
        rows_each = math.gcd(scheme.block_rows, *modules.values())
        scales = empty(-(-in_features // group), height // rows_each, of=torch.float32)
        return Matrix(empty(height, in_features, of=torch.uint8), "fp8", scales, group)
    has_float_codes = scheme.layout == "mxfp4" or scheme.is_nvfp4
    if in_features % (scheme.group if has_float_codes else group) or in_features % 8:
        raise StartupError(
            f"{next(iter(modules))} has {in_features} inputs, which groups of "
            f"{max(scheme.group, 8)} do not divide: use another checkpoint"
        )
    runs, padding = -(-in_features // RUN.value), -in_features % RUN.value
    values = empty(height, runs * QUARTER.value, of=torch.int16)
    if has_float_codes:
        scales = empty(runs, height, RUN.value // group, of=torch.uint8)
        if scheme.layout == "mxfp4":
            return Matrix(values, "mxfp4", scales, group, padding=padding)
        whole = empty(height // math.gcd(*modules.values()), 2, of=torch.float32)
        return Matrix(values, "nvfp4", scales, group, padding=padding, tensor_scales=whole)
    order = empty(in_features, of=torch.int32) if scheme.reordered else None
    return Matrix(values, "int4", empty(in_features // group, height, 2), group, order)


def _split(matrix: Matrix, modules: Modules) -> Iterator[Matrix]:
    """Views of each part's rows."""
    heights = list(modules.values())

    def pieces(tensor: Tensor | None, dim: int) -> Sequence[Tensor | None]:
        if tensor is None:
            return [None] * len(heights)
        rows_each = matrix.out_features // tensor.shape[dim]
        return tensor.split([height // rows_each for height in heights], dim)

    parts = matrix.values.split(heights), pieces(matrix.scales, 1), pieces(matrix.tensor_scales, 0)
    for values, scales, whole in zip(*parts, strict=True):
        yield replace(matrix, values=values, scales=scales, tensor_scales=whole)


def matrix_fills(
    scheme: Scheme | None, modules: Modules, matrix: Matrix, checkpoint: Checkpoint
) -> Iterator[Fill]:
    """The copies and repackings that bring the modules' weights into the matrix."""
    find, first_groups = checkpoint.find, None
    for module, part in zip(modules, _split(matrix, modules), strict=True):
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
        elif scheme.is_nvfp4:
            found = repacking.find_nvfp4(module, scheme, part, find)
            yield Repack(found.codes, part.values, partial(repacking.nvfp4_module, found, part))
        else:
            stored = repacking.find_int4(module, scheme, part, find)
            first_groups = first_groups or stored.groups
            if stored.groups and first_groups and not same_contents(first_groups, stored.groups):
                raise StartupError(
                    f"{stored.groups.name} differs from {first_groups.name}, which is not "
                    "supported: use another checkpoint"
                )
            yield Repack(stored.codes, part.values, partial(repacking.int4, stored, scheme, part))


def unquantised_fills(
    quantisation: Quantisation, module: str, target: Tensor, checkpoint: Checkpoint
) -> list[Fill]:
    """Fills a small plain matrix, which some quantisers round and others skip without saying so."""
    stored = checkpoint.find(*(f"{module}.{end}" for end in ("weight", "qweight", "weight_packed")))
    scheme = quantisation.scheme(module)
    if scheme is None or stored.is_float:
        return [(stored, target)]
    modules = {module: len(target)}
    matrix = allocate_matrix(scheme, modules, target.shape[1], target.dtype, target.device)
    fills = list(matrix_fills(scheme, modules, matrix, checkpoint))

    def run(read: Read) -> None:
        for fill in fills:
            if isinstance(fill, Repack):
                fill.run(read)
            else:
                fill[1].copy_(read(fill[0]))
        target.copy_(matrix.dequantised(target.dtype))

    return [Repack(stored, target, run)]
