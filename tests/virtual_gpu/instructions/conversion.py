"""cvt, between any two types."""

from tests.virtual_gpu.instructions.form import Form
from tests.virtual_gpu.instructions.values import (
    FLOATS,
    INTEGERS,
    c_type,
    decoded,
    encoded,
    lanewise,
    operand,
    width,
)

TO_WHOLE_NUMBER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def _to_pair(target: str, source: str) -> str:
    """From two registers, or from another pair."""
    target_half, source_half = target.removesuffix("x2"), source.removesuffix("x2")
    if source_half == source:
        halves = operand(1), operand(2)
    else:
        halves = f"{operand(1)} >> {width(source_half)}", operand(1)
    high, low = (encoded(target_half, decoded(source_half, bits)) for bits in halves)
    return f"(u64){high} << {width(target_half)} | {low}"


def _clamped(integer: str, value: str) -> str:
    """A float as an integer: NaN is 0, and what is out of range is the nearest end."""
    signed = integer.startswith("s")
    end = 2 ** (width(integer) - signed)
    least = -end if signed else 0
    return f"""({{
        double value = {value};
        isnan(value)      ? 0
        : value >= {end}.0 ? {end - 1}ul
                          : (u64)({c_type(integer)})fmax(value, {least}.0);
    }})"""


def convert(form: Form) -> str:
    form.refuse("rz", "rm", "rp", "rna", "relu", "pack")
    target, source, flush = form.types[0], form.types[1], form.has("ftz")
    if target.endswith("x2"):
        return lanewise(_to_pair(target, source))
    value = decoded(source, operand(1), flush)
    for rounding in TO_WHOLE_NUMBER.keys() & form.modifiers:
        value = f"{TO_WHOLE_NUMBER[rounding]}({value})"
    if source in FLOATS and target in INTEGERS:
        value = _clamped(target, value)
    elif target in INTEGERS:
        form.refuse("sat")
    elif form.has("sat"):
        value = f"fminf(fmaxf({value}, 0), 1)"
    return lanewise(encoded(target, value, flush))
