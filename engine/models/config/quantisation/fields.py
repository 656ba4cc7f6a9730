"""Reads the fields that several quantisers have, and refuses what the kernels cannot run."""

import re
from typing import Any

from ....checkpoint.json_fields import JsonFields
from ....errors import StartupError
from .schemes import Scheme


def unsupported(what: str) -> StartupError:
    return StartupError(
        f"{what} is not supported: use a checkpoint in FP8 or NVFP4, in 4-bit AWQ, GPTQ or "
        "compressed-tensors, gpt-oss in MXFP4, or the model's unquantised version"
    )


def require(fields: JsonFields, method: str, name: str, *allowed: Any) -> Any:
    """A field's value, which must be one of `allowed`. The first is the default."""
    value = fields.values[name] if fields.has(name) else allowed[0]
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise unsupported(f"{method} with {name} {str(value)[:60]}")
    return value


def module_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise StartupError(f"quantization_config has a bad module pattern: {error}") from error


def group_size(size: Any, least: int) -> int:
    if size in (None, -1):
        return 0
    if type(size) is not int or size < least or size & (size - 1):
        raise unsupported(f"a group size of {size}, which is not a power of two from {least} up,")
    return size


def fp8_scheme(block: list[int], rounds_inputs: bool = True) -> Scheme:
    if block and (len(block) != 2 or block[0] < 1):
        raise unsupported(f"FP8 in blocks of {block}")
    rows, columns = block or (1, -1)
    return Scheme("fp8", group_size(columns, 128), rows, rounds_inputs=rounds_inputs)
