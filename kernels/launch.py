"""The one way into every kernel, and the choice between a kernel and its torch twin."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .cards import tuning

P = ParamSpec("P")

# Turning this off changes no bits. It is for finding the cause of a fault on a card.
_DEPENDENT_LAUNCH = os.environ.get("PRONG_DEPENDENT_LAUNCH") != "0"

# The kernels that have been launched, for the build step that compiles them ahead of time.
launched: set[Any] = set()


def operation(twin: Callable[..., None]) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Pairs a Triton operation with its twin. Both write their results into their arguments."""

    def pair(on_gpu: Callable[P, None]) -> Callable[P, None]:
        @functools.wraps(on_gpu)
        def run(*args: P.args, **kwargs: P.kwargs) -> None:
            first: Any = args[0]
            (twin if first.is_cpu else on_gpu)(*args, **kwargs)

        return run

    return pair


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Runs a kernel, or on meta tensors only compiles it."""
    launched.add(kernel)
    early = tuning().dependent_launch * _DEPENDENT_LAUNCH
    kernel.run(
        *args,
        grid=grid,
        # Meta tensors have no memory: the kernel is compiled and not run.
        warmup=args[0].is_meta,
        EARLY=early,
        launch_pdl=early > 0,
        # Whether a multiply and an add fuse could differ between two variants of a kernel.
        enable_fp_fusion=False,
        **options,
    )


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    """Waits for the kernels ahead, which under programmatic dependent launch may not have ended.

    Every program must call it. Until then it may read only what no kernel writes: the step's
    table, and the weights.
    """
    if EARLY == 2:
        gdc_launch_dependents()
    if EARLY:
        gdc_wait()
    if EARLY == 1:
        gdc_launch_dependents()
