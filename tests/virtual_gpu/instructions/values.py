"""PTX's types, and C expressions that turn a register's bits into a value and back."""

INTEGERS = {f"{sign}{bits}" for sign in "bus" for bits in (8, 16, 32, 64)} | {"pred"}
FLOAT_WIDTHS = {"f64": 64, "f32": 32, "tf32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8}
FLOATS = set(FLOAT_WIDTHS)
# formats.h can read these, and not round to them.
READ_ONLY = {"tf32", "e5m2"}


def width(kind: str) -> int:
    """In bits. A type such as f16x2 is a pair in one register."""
    if kind.endswith("x2"):
        return 2 * width(kind.removesuffix("x2"))
    if kind in FLOATS:
        return FLOAT_WIDTHS[kind]
    return 8 if kind == "pred" else int(kind[1:])


def c_type(kind: str) -> str:
    """What C computes this type in."""
    if kind in FLOATS:
        return "double" if kind == "f64" else "float"
    return "u8" if kind == "pred" else kind.replace("b", "u")


def operand(index: int | str) -> str:
    """The bits of an operand, in the current lane."""
    return f"OPERAND({index})[lane]"


def decoded(kind: str, bits: str, flush: bool = False) -> str:
    value = f"as_{kind}({bits})" if kind in FLOATS else f"({c_type(kind)})({bits})"
    return f"flushed({value})" if flush and kind == "f32" else value


def encoded(kind: str, value: str, flush: bool = False) -> str:
    if kind in READ_ONLY:
        raise LookupError(kind)
    if kind in FLOATS:
        return f"of_{kind}(flushed({value}))" if flush and kind == "f32" else f"of_{kind}({value})"
    return f"(({value}) & 1)" if kind == "pred" else f"({c_type(kind)})({value})"


def lanewise(bits: str) -> str:
    """Sets the first operand. Inactive lanes are computed too, so that the loop vectorises."""
    return f"""
        u64 results[LANES];
        EACH_LANE results[lane] = {bits};
        set_result(warp, operands, lanes, results);"""
