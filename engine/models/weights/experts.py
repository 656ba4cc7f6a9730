"""Stacks a layer's experts, from a checkpoint that has them one by one, stacked or interleaved."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from prong.kernels import mxfp4
from prong.kernels.matrix import Matrix

from ...checkpoint.tensors import Checkpoint, Fill, Read, Repack, StoredTensor
from ...errors import StartupError
from ..config.experts import ExpertConfig
from ..config.quantisation import Scheme
from . import repacking
from .allocator import Projection, WeightAllocator
from .matrices import Modules, allocate_matrix, matrix_fills, scheme_of


def expert_projection(
    layer: WeightAllocator, experts: ExpertConfig, stacked: str, modules: Modules, in_features: int
) -> Projection:
    """One projection of every expert. `modules` are named within an expert, and `stacked` is the
    tensor that holds them all, if the checkpoint has one."""
    traits, count = experts.traits, experts.count
    parent = layer.prefix + traits.names.module
    stacked = f"{layer.prefix}{traits.stacked}.{stacked}"

    def modules_of(expert: int) -> Modules:
        return {f"{parent}.{expert}.{module}": rows for module, rows in modules.items()}

    def fills(checkpoint: Checkpoint) -> Iterator[Fill]:
        shape, stack = (count, matrix.out_features, in_features), checkpoint.get(stacked)
        if stack and stack.shape != shape and stack.shape == (count, shape[2], shape[1]):
            yield from _inputs_first(stacked, scheme, matrix, checkpoint)
            return
        each = [modules_of(expert) for expert in range(count)]
        _name_pieces(checkpoint, stacked, each)
        for expert, own in enumerate(each):
            yield from matrix_fills(scheme, own, matrix.expert(expert), checkpoint)

    # The first expert speaks for all: another format would show as its tensors are found.
    first = modules_of(0)
    scheme = scheme_of(layer.model.quantisation, first)
    _check_format(scheme, layer.model.family, traits.interleaved)
    matrix = allocate_matrix(scheme, first, in_features, layer.dtype, layer.device, (count,))
    bias = layer.empty(count, matrix.out_features) if traits.biased else None
    stack = Projection(matrix, bias, first)
    layer.projections.append(stack)
    layer.sources.append(partial(_interleaved, stacked, stack) if traits.interleaved else fills)
    return stack


def _check_format(scheme: Scheme | None, family: str, interleaved: bool) -> None:
    if scheme and scheme.reordered:
        raise StartupError(
            "experts quantised with desc_act or actorder group are not supported: "
            "use a checkpoint without it"
        )
    if scheme and scheme.layout != "fp8_at_load" and interleaved != (scheme.layout == "mxfp4"):
        raise StartupError(
            f"{family} with {scheme.layout} experts is not supported: "
            "use the model as its makers published it"
        )


def _name_pieces(checkpoint: Checkpoint, stacked: str, experts: Sequence[Modules]) -> None:
    """Names the pieces of transformers' stacked tensors as a checkpoint of modules would."""
    for suffix in ("", "_scale_inv"):
        if stack := checkpoint.get(stacked + suffix):
            for modules, own in zip(experts, stack.unstack(len(experts)), strict=True):
                for module, piece in zip(modules, own.split(len(modules)), strict=True):
                    checkpoint[f"{module}.weight{suffix}"] = piece


def _inputs_first(
    name: str, scheme: Scheme | None, matrix: Matrix, checkpoint: Checkpoint
) -> Iterator[Fill]:
    """The fills from Qwen3-VL's published layout, plain or in FP8, which is the transpose."""

    def transpose_codes(stored: StoredTensor, target: Matrix, read: Read) -> None:
        target.values.copy_(read(stored).view(torch.uint8).T)

    count, has_scales = len(matrix.values), scheme and scheme.layout != "fp8_at_load"
    stack = checkpoint[name]
    stack.expect(stack.shape, torch.float8_e4m3fn if has_scales else torch.float32)
    scales = checkpoint.find(f"{name}_scale_inv").unstack(count) if has_scales else None
    for expert, stored in enumerate(stack.unstack(count)):
        target = matrix.expert(expert)
        run = partial(repacking.interleaved_expert, [stored], 1, target)
        if scales and target.scales is not None:
            yield scales[expert], target.scales
            run = partial(transpose_codes, stored, target)
        yield Repack(stored, target.values, run)


def _interleaved(name: str, stack: Projection, checkpoint: Checkpoint) -> Iterator[Fill]:
    """The fills from gpt-oss's layout, plain or in MXFP4."""
    matrix, bias, sides, find = stack.matrix, stack.bias, len(stack.modules), checkpoint.find
    count, height, depth = len(matrix.values), matrix.out_features, matrix.in_features
    assert bias is not None
    biases = find(f"{name}_bias").expect(bias.shape)
    yield Repack(biases, bias, partial(repacking.interleaved_biases, biases, sides, bias))
    if matrix.kind == "mxfp4":
        shape = (count, height, depth // mxfp4.GROUP)
        blocks = find(f"{name}_blocks").expect((*shape, mxfp4.GROUP // 2), torch.uint8)
        scales = find(f"{name}_scales").expect(shape, torch.uint8)
        sources = [blocks.unstack(count), scales.unstack(count)]
    else:
        sources = [find(name).expect((count, depth, height)).unstack(count)]
    for expert, stored in enumerate(zip(*sources, strict=True)):
        target = matrix.expert(expert)
        run = partial(repacking.interleaved_expert, stored, sides, target)
        yield Repack(stored[0], target.values, run)
