"""The matmuls that a model launches, and a way to run each with any tile, on random values."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch import Tensor

from builder.dry_gpu import dry_runner, pretend_gpu
from prong.engine.config import EngineConfig
from prong.engine.models.config.description import ModelDescription
from prong.kernels import experts, linear, tiles
from prong.kernels.cards import Card
from prong.kernels.matrix import Matrix
from prong.kernels.operands import Staging
from prong.kernels.routing import Routes, route
from prong.kernels.tiles import Problem, Tile

_OPERATIONS: dict[str, Callable[..., None]] = {
    "linear": linear.linear,
    "expert_linear": experts.expert_linear,
}


class Matmul(NamedTuple):
    operation: str
    arguments: dict[str, Any]

    @property
    def out(self) -> Tensor:
        return self.arguments["out"]

    @property
    def weight(self) -> Matrix:
        return self.arguments["weight"]

    def run(self, tile: Tile, weights: list[Matrix]) -> None:
        others = {name: value for name, value in self.arguments.items() if name != "out"}
        with _choosing(lambda *_: tile):
            for weight in weights:
                _OPERATIONS[self.operation](self.out, **others | {"weight": weight})

    def filled(self) -> "Matmul":
        """The same on the card. Its values are random, since zeros hide faults and run faster."""
        return self._replace(arguments={k: _filled(v) for k, v in self.arguments.items()})

    def set_live(self, tokens: int) -> None:
        table, routes = self.arguments["table"], self.arguments.get("routes")
        table[:1] = tokens
        if routes:
            routes.counts.zero_()
            scores = torch.randn(len(self.out), len(routes.counts), device=table.device)
            route(scores, routes, table, True)


@contextmanager
def _choosing(choose: Callable[..., Tile]) -> Iterator[None]:
    with patch.object(linear, "choose_tile", choose), patch.object(experts, "choose_tile", choose):
        yield


def matmuls_of(model: ModelDescription) -> dict[Problem, list[Matmul]]:
    """On meta tensors, as the engine's own start launches them. Several may share a problem, since
    a tile is chosen without regard to depth."""
    found: dict[Problem, dict[object, Matmul]] = {}
    asked: list[Problem] = []

    def choose(problem: Problem, itemsize: int) -> Tile:
        asked.append(problem)
        return tiles.choose_tile(problem, itemsize)

    def spy(name: str) -> Callable[..., None]:
        def record(*args: Any, **kwargs: Any) -> None:
            operation = _OPERATIONS[name]
            operation(*args, **kwargs)
            matmul = Matmul(name, inspect.signature(operation).bind(*args, **kwargs).arguments)
            sizes = matmul.out.shape, matmul.weight.values.shape
            found.setdefault(asked.pop(), {}).setdefault(sizes, matmul)

        return record

    callers = [module for name, module in sys.modules.items() if name.startswith("prong.engine.")]
    with ExitStack() as patches:
        patches.enter_context(_choosing(choose))
        patches.enter_context(patch.object(triton.JITFunction, "run", lambda *_, **__: None))
        for name, operation in _OPERATIONS.items():
            for module in callers:
                if getattr(module, name, None) is operation:
                    patches.enter_context(patch.object(module, name, spy(name)))
        dry_runner(model, EngineConfig(model.family)).load_kernels()
    return {problem: list(matmuls.values()) for problem, matmuls in found.items()}


def compile_dry(card: Card, tile: Tile, matmul: Matmul) -> None:
    """Puts its kernel in Triton's cache, from a process that never opens the card."""
    pretend_gpu(card)
    matmul.run(tile, [matmul.weight])


def _filled(value: Any) -> Any:
    if isinstance(value, Matrix):
        return random_matrix(value)
    if isinstance(value, Routes):
        return Routes(*map(_filled, value))
    if isinstance(value, Staging):
        codes, scales = _random_codes(_filled(value.values)), _filled(value.scales)
        return value._replace(values=codes, scales=scales.uniform_(1 / 16, 1 / 8))
    if not isinstance(value, Tensor):
        return value
    blank = torch.zeros(value.shape, dtype=value.dtype, device="cuda")
    return blank.normal_() if value.is_floating_point() else blank


def _random_codes(codes: Tensor) -> Tensor:
    """FP8 below 0x60, of either sign: none is NaN."""
    return codes.random_(0, 256).bitwise_and_(0xDF)


def random_matrix(like: Matrix) -> Matrix:
    values, scales, whole = map(_filled, (like.values, like.scales, like.tensor_scales))
    return randomise(replace(like, values=values, scales=scales, tensor_scales=whole))


def randomise(matrix: Matrix) -> Matrix:
    """Fills it in place. It is in one of the formats that the benchmark's shapes have."""
    values, scales, size = matrix.values, matrix.scales, matrix.in_features**-0.5
    if scales is None:
        values.normal_(0, size)
    elif matrix.kind == "fp8":
        _random_codes(values)
        scales.uniform_(size / 16, size / 8)
    elif matrix.tensor_scales is not None:
        values.random_(-(2**15), 2**15)
        # From 1 to 2.
        scales.random_(176, 184)
        matrix.tensor_scales.fill_(1)[..., 0] = size / 4
    else:
        values.random_(-(2**15), 2**15)
        scales.uniform_(size / 8, size / 4)[..., 1] = 8
    return matrix
