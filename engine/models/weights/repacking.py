"""Turns the quantisers' layouts into the kernels', on the device and a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prong.kernels import fp8, nvfp4
from prong.kernels.matrix import RUN, Matrix, pack_int4, unpack_int4

from ...checkpoint.tensors import Read, StoredTensor
from ...errors import StartupError
from ..config.quantisation import Scheme

# Each scratch stream holds a few bytes for each of this many weights.
WEIGHTS_AT_ONCE = 1 << 22


def _spans(count: int, weights_each: int, multiple: int = 1) -> Iterator[slice]:
    step = max(1, WEIGHTS_AT_ONCE // weights_each // multiple) * multiple
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def round_to_fp8(weight: StoredTensor, target: Matrix, read: Read) -> None:
    assert target.scales is not None
    for rows in _spans(target.out_features, target.in_features):
        target.values[rows], target.scales[0, rows] = fp8.round_rows(read(weight.rows(rows)))


def fp8_scales(stored: StoredTensor, scheme: Scheme, target: Matrix) -> Callable[[Read], None]:
    """Checks the stored scales' shape, and returns what spreads them over the target's rows."""
    scales = target.scales
    assert scales is not None
    shape = (-(-target.out_features // scheme.block_rows), len(scales))
    # Writers differ in the dimensions of size 1 that they keep.
    flexible = not scheme.group and math.prod(stored.shape) in (1, target.out_features)
    flexible |= stored.shape == (shape[0], 1, shape[1], 1)
    stored.expect(stored.shape if flexible else shape)

    def fill(read: Read) -> None:
        blocks = read(stored).float().view(-1, shape[1]).expand(shape)
        repeats = scheme.block_rows * scales.shape[1] // target.out_features
        scales.copy_(blocks.repeat_interleave(repeats, 0)[: scales.shape[1]].T)

    return fill


class StoredInt4(NamedTuple):
    """The tensors of one 4-bit module."""

    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    # The group of each column.
    groups: StoredTensor | None


def find_int4(
    module: str, scheme: Scheme, target: Matrix, find: Callable[..., StoredTensor]
) -> StoredInt4:
    def words(name: str, *shape: int) -> StoredTensor:
        return find(f"{module}.{name}").expect(shape, torch.int32)

    height, depth = target.out_features, target.in_features
    groups, eighth = depth // target.group, -(-height // 8)
    if scheme.layout == "pack-quantized":
        return StoredInt4(
            words("weight_packed", height, depth // 8),
            find(f"{module}.weight_scale").expect((height, groups)),
            words("weight_zero_point", eighth, groups) if scheme.has_zeros else None,
            words("weight_g_idx", depth) if scheme.reordered else None,
        )
    return StoredInt4(
        words("qweight", *((depth, eighth) if scheme.layout == "awq" else (depth // 8, height))),
        find(f"{module}.scales").expect((groups, height)),
        words("qzeros", groups, eighth),
        words("g_idx", depth) if scheme.reordered else None,
    )


def _nibbles(words: Tensor, interleaved: bool = False) -> Tensor:
    """Two codes for each byte along the last dimension, lowest bits first. AWQ interleaves:
    its int32s hold the even places and then the odd ones."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], -1)
    if interleaved:
        codes = codes.view(-1, 2, 4).mT
    return codes.reshape(len(words), -1)


def int4(stored: StoredInt4, scheme: Scheme, target: Matrix, read: Read) -> None:
    """Fills the target from AWQ's, GPTQ's or compressed-tensors' packing."""
    height, depth, awq = target.out_features, target.in_features, scheme.layout == "awq"
    assert target.scales is not None
    scales, zeros = target.scales.unbind(2)
    if scheme.layout == "pack-quantized":
        for rows in _spans(height, depth):
            target.values[rows] = pack_int4(_nibbles(read(stored.codes.rows(rows))))
        scales.copy_(read(stored.scales).T)
        zeros[:] = _nibbles(read(stored.zeros).T)[:, :height] if stored.zeros else 8
    else:
        for span in _spans(depth, height, RUN.value):
            if awq:
                codes = _nibbles(read(stored.codes.rows(span)), interleaved=True).T[:height]
            else:
                codes = _nibbles(read(stored.codes.rows(slice(span.start // 8, span.stop // 8))).T)
            words = pack_int4(codes)
            target.values.narrow(1, span.start // 4, words.shape[1]).copy_(words)
        scales.copy_(read(stored.scales))
        assert stored.zeros
        # GPTQ's first format takes one from each zero, borrowing across the word.
        words = read(stored.zeros) + (0x11111111 if scheme.layout == "gptq" else 0)
        zeros.copy_(_nibbles(words, interleaved=awq)[:, :height])
    if stored.groups:
        _gather_groups(stored.groups, target, read)


def _gather_groups(stored: StoredTensor, target: Matrix, read: Read) -> None:
    """Sorts the columns by group. The inputs then follow the same order at every step."""
    groups, order = read(stored).sort(stable=True)
    regular = torch.arange(target.in_features, device=groups.device) // target.group
    if (groups != regular).any():
        raise StartupError(
            f"{stored.name} in {stored.path} does not make groups of {target.group}, "
            "which config.json implies"
        )
    assert target.order is not None
    target.order.copy_(order)
    for rows in _spans(target.out_features, target.in_features):
        target.values[rows] = pack_int4(unpack_int4(target.values[rows])[:, order])


class StoredNvfp4(NamedTuple):
    """The tensors of one NVFP4 module."""

    codes: StoredTensor
    scales: StoredTensor
    tensor_scale: StoredTensor
    # ModelOpt's tensor scale multiplies, and compressed-tensors' divides.
    divides: bool


def find_nvfp4(
    module: str, scheme: Scheme, target: Matrix, find: Callable[..., StoredTensor]
) -> StoredNvfp4:
    height, depth = target.out_features, target.in_features
    divides = scheme.layout == "nvfp4-pack-quantized"
    codes = find(f"{module}.weight_packed" if divides else f"{module}.weight")
    codes.expect((height, depth // 2), torch.uint8)
    scales = find(f"{module}.weight_scale")
    scales.expect((height, depth // target.group), torch.float8_e4m3fn)
    whole = find(f"{module}.weight_global_scale" if divides else f"{module}.weight_scale_2")
    return StoredNvfp4(codes, scales, whole.expect((1,) if whole.shape else ()), divides)


def nvfp4_module(stored: StoredNvfp4, target: Matrix, read: Read) -> None:
    assert target.scales is not None and target.tensor_scales is not None
    for rows in _spans(target.out_features, target.in_features):
        scales = read(stored.scales.rows(rows))
        fields = scales.view(torch.uint8)
        if int(fields.max()) >= 0x7F:
            raise StartupError(
                f"{stored.scales.name} in {stored.scales.path} has a scale that is negative or "
                "not a number: use another checkpoint"
            )
        target.scales[:, rows] = nvfp4.pack_scales(scales)
        # A group's codes are one int64, and must be zero where their scale is.
        groups = read(stored.codes.rows(rows)).view(torch.int64).mul_(fields != 0)
        target.values[rows] = pack_int4(_nibbles(groups))
    target.tensor_scales.fill_(1)[:, int(stored.divides)] = read(stored.tensor_scale)


def _parted(rows: Tensor, sides: int) -> Tensor:
    """From alternating gate and up rows to all the gate rows, then all the up rows."""
    return rows.unflatten(0, (-1, sides)).transpose(0, 1).flatten(0, 1)


def interleaved_biases(stored: StoredTensor, sides: int, target: Tensor, read: Read) -> None:
    target.copy_(_parted(read(stored).T, sides).T)


def interleaved_expert(
    stored: Sequence[StoredTensor], sides: int, target: Matrix, read: Read
) -> None:
    """Fills one expert from MXFP4 blocks and their scales, or from plain weights, inputs first."""
    first = read(stored[0])
    weights = _parted(first if target.kind == "mxfp4" else first.T, sides)
    if target.scales is None:
        target.values.copy_(weights)
        return
    for rows in _spans(target.out_features, target.in_features):
        if target.kind == "mxfp4":
            target.values[rows] = pack_int4(_nibbles(weights[rows]))
        else:
            target.values[rows], target.scales[0, rows] = fp8.round_rows(weights[rows])
    if target.kind == "mxfp4":
        exponents = _parted(read(stored[1]), sides)
        padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[1] % 4))
        target.scales.copy_(padded.unflatten(1, (-1, 4)).transpose(0, 1))
