"""The native parts of importing torch and starting CUDA, done early and without the GIL.

Both are only a head start: torch does each again, and reports any failure.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path


def torch_folder() -> Path:
    spec = find_spec("torch")
    assert spec and spec.origin
    return Path(spec.origin).parent


def load_torch_libraries(as_it_begins: Callable[[], None]) -> None:
    """Loads all of torch's libraries. An import, or `CDLL`, would hold the GIL throughout."""
    dlopen, library = ctypes.CDLL(None).dlopen, bytes(torch_folder() / "lib/libtorch.so")
    as_it_begins()
    dlopen(library, os.RTLD_NOW)


def start_cuda() -> None:
    """Makes the first GPU's primary context, which is the one that torch uses."""
    with suppress(OSError):
        driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), 0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
