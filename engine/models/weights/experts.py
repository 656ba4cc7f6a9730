"""A layer's router and stacked experts, and where they come from in a checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from prong.engine.checkpoint.tensors import Fill, Repack, StoredTensor
from prong.engine.errors import StartupError
from prong.engine.models.config.description import ModelDescription
from prong.engine.models.config.experts import ExpertConfig
from prong.engine.models.config.quantisation import Scheme
from prong.engine.models.weights import repacking
from prong.engine.models.weights.matrices import (
    Find,
    Parts,
    allocate_matrix,
    matrix_fills,
    scheme_of,
)
from prong.kernels import mxfp4
from prong.kernels.matrix import Matrix


@dataclass
class ExpertWeights:
    """The router is never quantised. The rest have a first dimension that counts experts."""

    router: Matrix
    router_bias: Tensor | None
    gate_up: Matrix
    gate_up_bias: Tensor | None
    down: Matrix
    down_bias: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        biases = (self.router_bias, self.gate_up_bias, self.down_bias)
        matrices = self.router.tensors + self.gate_up.tensors + self.down.tensors
        return matrices + [bias for bias in biases if bias is not None]


def _stacked(experts: ExpertConfig) -> dict[str, str]:
    return {field: f"{experts.names.stacked}.{field}_proj" for field in ("gate_up", "down")}


def _parts(model: ModelDescription, layer: str, field: str, expert: int = 0) -> Parts:
    assert model.experts
    names, inner = model.experts.names, model.experts.intermediate_size
    gate, up, down = (f"{layer}.{names.experts}.{expert}.{part}" for part in names.parts)
    return {gate: inner, up: inner} if field == "gate_up" else {down: model.hidden_size}


def _scheme(
    model: ModelDescription, experts: ExpertConfig, layer: str, field: str
) -> Scheme | None:
    """The first expert speaks for all: another format would show as its tensors are found."""
    scheme = scheme_of(model.quantisation, _parts(model, layer, field))
    if scheme and scheme.reordered:
        raise StartupError(
            "experts quantised with desc_act or actorder group are not supported: "
            "use a checkpoint without it"
        )
    stored_quantised = scheme and scheme.layout != "fp8_at_load"
    if scheme and stored_quantised and experts.names.interleaved != (scheme.layout == "mxfp4"):
        raise StartupError(
            f"{model.family} with {scheme.layout} experts is not supported: "
            "use the model as its makers published it"
        )
    return scheme


def allocate_experts(
    model: ModelDescription, layer: str, dtype: torch.dtype, device: torch.device | str
) -> ExpertWeights:
    """`layer` is the layer's name in the checkpoint."""
    experts, hidden = model.experts, model.hidden_size
    assert experts

    def bias(*shape: int) -> Tensor | None:
        return torch.empty(shape, dtype=dtype, device=device) if experts.biased else None

    def stack(field: str, depth: int) -> Matrix:
        scheme, parts = _scheme(model, experts, layer, field), _parts(model, layer, field)
        return allocate_matrix(scheme, parts, depth, dtype, device, (experts.count,))

    return ExpertWeights(
        router=Matrix(torch.empty(experts.count, hidden, dtype=dtype, device=device)),
        router_bias=bias(experts.count),
        gate_up=stack("gate_up", hidden),
        gate_up_bias=bias(experts.count, 2 * experts.intermediate_size),
        down=stack("down", experts.intermediate_size),
        down_bias=bias(experts.count, hidden),
    )


def unstacked(
    model: ModelDescription, layer: str, stored: Mapping[str, StoredTensor]
) -> Iterator[tuple[str, StoredTensor]]:
    """Names the pieces of transformers' stacked tensors as a checkpoint of modules would."""
    experts = model.experts
    if experts is None or experts.names.interleaved:
        return
    for field, name in _stacked(experts).items():
        for suffix in ("", "_scale_inv"):
            if stack := stored.get(f"{layer}.{name}{suffix}"):
                for expert, own in enumerate(stack.unstack(experts.count)):
                    modules = _parts(model, layer, field, expert)
                    for module, piece in zip(modules, own.split(len(modules)), strict=True):
                        yield f"{module}.weight{suffix}", piece


def expert_fills(
    model: ModelDescription, layer: str, weights: ExpertWeights, find: Find
) -> Iterator[Fill]:
    experts = model.experts
    assert experts
    router = f"{layer}.{experts.names.router}"
    yield find(f"{router}.weight", f"{layer}.mlp.gate.weight"), weights.router.values
    if weights.router_bias is not None:
        yield find(f"{router}.bias"), weights.router_bias
    for field, name in _stacked(experts).items():
        stack, bias = getattr(weights, field), getattr(weights, f"{field}_bias")
        if experts.names.interleaved:
            sides = len(_parts(model, layer, field))
            yield from _interleaved_fills(f"{layer}.{name}", stack, bias, sides, find)
            continue
        scheme = _scheme(model, experts, layer, field)
        for expert in range(experts.count):
            parts = _parts(model, layer, field, expert)
            yield from matrix_fills(scheme, parts, stack.expert(expert), find)


def _interleaved_fills(
    name: str, stack: Matrix, bias: Tensor, sides: int, find: Find
) -> Iterator[Fill]:
    count, height, depth = len(stack.values), stack.out_features, stack.in_features
    biases = find(f"{name}_bias").expect(bias.shape)
    yield Repack(biases, bias, partial(repacking.interleaved_biases, biases, sides, bias))
    if stack.kind == "mxfp4":
        shape = (count, height, depth // mxfp4.GROUP)
        blocks = find(f"{name}_blocks").expect((*shape, mxfp4.GROUP // 2), torch.uint8)
        scales = find(f"{name}_scales").expect(shape, torch.uint8)
        sources = [blocks.unstack(count), scales.unstack(count)]
    else:
        sources = [find(name).expect((count, depth, height)).unstack(count)]
    for expert, stored in enumerate(zip(*sources, strict=True)):
        target = stack.expert(expert)
        run = partial(repacking.interleaved_expert, stored, sides, target)
        yield Repack(stored[0], target.values, run)
