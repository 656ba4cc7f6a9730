"""The virtual GPU's library as Python sees it: native/machine/machine.h's structures, and the
vgpu_* functions of native/runtime. Importing this loads nothing."""

import ctypes
import enum
import functools
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_long, c_uint64, c_void_p

from tests.virtual_gpu import is_virtual

COUNTS = "launches", "programs", "steps", "longest", "read", "written", "flops"
# A kernel's first registers, in the machine's order.
SPECIAL_REGISTERS = (
    "%tid.x", "%laneid", "%ntid.x",
    "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z",
)  # fmt: skip
SHARED_BASE = 1024

Callback = ctypes.CFUNCTYPE(c_int, c_long)


class Flow(enum.IntEnum):
    PLAIN = 0
    WHOLE_WARP = 1
    BRANCH = 2
    BARRIER = 3
    EXIT = 4


class Instruction(ctypes.Structure):
    _fields_ = (
        ("handler", c_void_p),
        ("flow", c_int32),
        ("guard", c_int32),
        ("guard_negated", c_int32),
        ("target", c_int32),
        ("first_operand", c_int32),
        ("line", c_int32),
    )


class Parameter(ctypes.Structure):
    _fields_ = (("size", c_int32), ("written_through", c_int32))


class Kernel(ctypes.Structure):
    """ctypes keeps alive whatever is assigned to a pointer here, for as long as this object."""

    _fields_ = (
        ("name", c_char_p),
        ("lines", POINTER(c_char_p)),
        ("code", POINTER(Instruction)),
        ("operands", POINTER(c_int32)),
        ("parameters", POINTER(Parameter)),
        ("constants", POINTER(c_uint64)),
        ("parameter_count", c_int32),
        ("constant_count", c_int32),
        ("register_count", c_int32),
        ("threads", c_int32),
        *((name, c_uint64) for name in COUNTS),
    )


class Extent(ctypes.Structure):
    _fields_ = (("start", c_uint64), ("end", c_uint64))


@functools.cache
def runtime() -> ctypes.CDLL:
    if not is_virtual():
        raise RuntimeError("this process is not on the virtual GPU: start it with scripts/gpu")
    library = ctypes.CDLL("libcuda.so.1")
    library.vgpu_enqueue.argtypes = c_void_p, Callback, c_long
    library.vgpu_set_extents.argtypes = POINTER(Extent), c_int
    library.vgpu_skip_kernels.argtypes = (c_bool,)
    library.cudaGetErrorString.restype = c_char_p
    return library
