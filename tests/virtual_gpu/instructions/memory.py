"""Loads, stores, atomics and asynchronous copies. An address that names no space is global."""

from tests.virtual_gpu.instructions.arithmetic import formula
from tests.virtual_gpu.instructions.form import Form
from tests.virtual_gpu.instructions.values import (
    INTEGERS,
    c_type,
    decoded,
    encoded,
    lanewise,
    operand,
    width,
)


def _is_shared(form: Form) -> bool:
    form.refuse("local", "const", "shared::cluster", "async")
    return form.has("shared") or form.has("shared::cta")


def _elements(form: Form) -> tuple[str, int, int]:
    """The C type of one element in memory, the number of them, and their size in all."""
    kind, (count,) = form.types[-1], form.numbers(r"v(\d)") or [1]
    element = c_type(kind) if kind in INTEGERS else f"u{width(kind)}"
    return element, count, count * width(kind) // 8


def load(form: Form) -> str:
    element, count, size = _elements(form)
    if form.has("param"):
        # A parameter has a register, so an offset into it is a shift.
        return lanewise(f"({element})({operand(1)} >> 8 * {operand(2)})")
    if _is_shared(form):
        place = f"shared_at(ADDRESS({count}), {size})"
    else:
        place = f"global_for_read(warp, ADDRESS({count}), {size}, {size})"
    return f"""
        EACH_ACTIVE_LANE {{
          const {element} *values = {place};
          for (int each = 0; each < {count}; each++) {operand("each")} = values[each];
        }}"""


def store(form: Form) -> str:
    element, count, size = _elements(form)
    if _is_shared(form):
        write = f"memcpy(shared_at(ADDRESS(0), {size}), values, {size})"
    else:
        write = f"write_global(warp, ADDRESS(0), values, {size})"
    return f"""
        EACH_ACTIVE_LANE {{
          {element} values[{count}];
          for (int each = 0; each < {count}; each++) values[each] = {operand("2 + each")};
          {write};
        }}"""


def atomic(form: Form) -> str:
    """atom, which returns the old value, and red, which has no operand for it."""
    form.refuse("v2", "v4", "v8", "f16x2", "bf16x2")
    kind, (element, _, size) = form.types[-1], _elements(form)
    address = 1 if form.name == "atom" else 0
    if form.has("exch"):
        new = "b"
    elif form.has("cas"):
        new = f"a == b ? {operand(address + 3)} : a"
    else:
        operations = [each for each in ("add", "min", "max", "and", "or", "xor") if form.has(each)]
        new = formula(operations[0], kind)
    if _is_shared(form):
        place = f"shared_at(ADDRESS({address}), {size})"
    else:
        place = f"global_for_atomic(warp, ADDRESS({address}), {size})"
    return f"""
        EACH_ACTIVE_LANE {{
          {element} *place = {place};
          {element} old = *place;
          {c_type(kind)} a = {decoded(kind, "old")}, b = {decoded(kind, operand(address + 2))};
          *place = {encoded(kind, new)};
          {f"{operand(0)} = old;" if form.name == "atom" else ""}
        }}"""


def start_copies(form: Form) -> str:
    """Two addresses and a size, then perhaps how much of that size to read."""
    form.refuse("L2::cache_hint")
    return f"start_copies(warp, operands, lanes, {form.register_count - 1});"
