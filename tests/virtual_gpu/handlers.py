"""Compiles and loads handlers: the C functions that each run one form of instruction.

Those that a kernel is the first to need go into one shared object, by one call of gcc. A link to it
under each handler's name is how later kernels and processes find them.
"""

import ctypes
import functools
import os
import tempfile
from pathlib import Path

from tests.virtual_gpu import build, instructions
from tests.virtual_gpu.cache import digest, locked
from tests.virtual_gpu.instructions.form import Form


@functools.cache
def _folder() -> Path:
    """Beside the library that this process runs on, whose structures the handlers must share."""
    return Path(os.environ["TRITON_LIBCUDA_PATH"]) / "handlers"


@functools.cache
def _function(form: Form) -> tuple[str, str]:
    """A handler's name and definition."""
    body = instructions.handler_body(form)
    name = f"handler_{digest(body)}"
    return name, f"void {name}(Warp *warp, const s32 *operands, u32 lanes) {{{body}\n}}\n"


@functools.cache
def _address(name: str) -> int:
    return ctypes.cast(ctypes.CDLL(str(_folder() / name))[name], ctypes.c_void_p).value or 0


def _compile(definitions: dict[str, str]) -> None:
    batch = Path(tempfile.mkdtemp(prefix="batch-", dir=_folder()))
    (batch / "handlers.c").write_text("\n".join(definitions.values()))
    build.compile_handlers(batch / "handlers.c", batch / "handlers.so", _folder().parent)
    for name in definitions:
        (_folder() / name).symlink_to(f"{batch.name}/handlers.so")


def addresses(forms: set[Form]) -> dict[Form, int]:
    functions = {form: _function(form) for form in forms}

    def missing() -> dict[str, str]:
        return {name: code for name, code in functions.values() if not (_folder() / name).exists()}

    if missing():
        with locked(_folder()):
            if definitions := missing():
                _compile(definitions)
    return {form: _address(name) for form, (name, _) in functions.items()}
