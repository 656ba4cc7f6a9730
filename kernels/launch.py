"""The one way into every kernel, and the choice between a kernel and its torch twin."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

P = ParamSpec("P")

# Turning this off changes no bits. It is for finding the cause of a fault on a card.
_DEPENDENT_LAUNCH = os.environ.get("PRONG_DEPENDENT_LAUNCH") != "0"

# The kernels that have been launched, for the build step that compiles them ahead of time.
launched: set[Any] = set()

# Bytes of shared memory that one block may have, by compute capability.
SHARED_MEMORY = {
    80: 163 * 1024,
    86: 99 * 1024,
    89: 99 * 1024,
    90: 227 * 1024,
    100: 227 * 1024,
    120: 99 * 1024,
}


@functools.cache
def capability() -> int:
    """The GPU's compute capability, such as 90."""
    return triton.runtime.driver.active.get_current_target().arch


def shared_memory() -> int:
    return SHARED_MEMORY.get(capability(), min(SHARED_MEMORY.values()))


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
    early = _DEPENDENT_LAUNCH and capability() >= 90
    kernel.run(
        *args,
        grid=grid,
        # Meta tensors have no memory: the kernel is compiled and not run.
        warmup=args[0].is_meta,
        EARLY=early,
        launch_pdl=early,
        # Whether a multiply and an add fuse could differ between two variants of a kernel.
        enable_fp_fusion=False,
        **options,
    )


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    """Every kernel's first act: under programmatic dependent launch it starts before the
    kernel ahead of it has ended, and must touch no memory until then."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
