"""The C code of each PTX instruction. To support another, give it a writer in WRITERS.

A writer returns the body of a handler, which runs one instruction for one warp. native/machine's
warp.h and handlers.h declare what the body can use.
"""

from collections.abc import Callable

from tests.virtual_gpu.instructions import arithmetic, conversion, lanes, memory, tensor_cores
from tests.virtual_gpu.instructions.form import Form


def _always(code: str) -> Callable[[Form], str]:
    return lambda _form: code


# Warps run in order and one at a time, so these have nothing left to do.
_IDLE = (
    "fence", "membar", "bar.warp", "prefetch", "cp.async.bulk.prefetch", "nanosleep",
    "griddepcontrol.launch_dependents", "wgmma.fence", "wgmma.commit_group", "wgmma.wait_group",
)  # fmt: skip

# By the start of a mnemonic.
WRITERS: dict[str, Callable[[Form], str]] = {
    **dict.fromkeys(_IDLE, _always("")),
    **dict.fromkeys(arithmetic.NAMES, arithmetic.calculate),
    "mov": arithmetic.move,
    "cvt": conversion.convert,
    "ld": memory.load,
    "st": memory.store,
    "atom": memory.atomic,
    "red": memory.atomic,
    "cp.async.ca": memory.start_copies,
    "cp.async.cg": memory.start_copies,
    "cp.async.commit_group": _always("commit_copies(warp);"),
    "cp.async.wait_group": _always("await_copies(warp, OPERAND(0)[0]);"),
    "cp.async.wait_all": _always("commit_copies(warp); await_copies(warp, 0);"),
    "shfl.sync": lanes.shuffle,
    "vote.sync": lanes.vote,
    "redux.sync": lanes.reduce,
    "ldmatrix": tensor_cores.move_matrices,
    "stmatrix": tensor_cores.move_matrices,
    "mma.sync": tensor_cores.mma,
    "wgmma.mma_async.sync": tensor_cores.wgmma,
    "griddepcontrol.wait": _always("warp->inputs_awaited = 1;"),
    "trap": _always('fault("trap");'),
}

# Diverged lanes must meet at these.
WHOLE_WARP = ("shfl", "redux", "vote", "ldmatrix", "stmatrix", "mma", "wgmma", "bar.warp")


def handler_body(form: Form) -> str:
    """A writer refuses a form by failing to look some part of it up."""
    start = form.mnemonic
    while start and start not in WRITERS:
        start = start.rpartition(".")[0]
    try:
        return WRITERS[start](form)
    except LookupError as error:
        advice = "docs/virtual-gpu.md says how to add it"
        raise NotImplementedError(f"the virtual GPU lacks {form.mnemonic}: {advice}") from error
