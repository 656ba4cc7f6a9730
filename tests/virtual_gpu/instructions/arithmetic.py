"""Instructions that compute, in each lane, one register from others.

A formula is a C expression of the inputs a, b and c, which have the type `Value`, of WIDTH bits.
"""

from tests.virtual_gpu.instructions.form import Form
from tests.virtual_gpu.instructions.values import (
    FLOATS,
    c_type,
    decoded,
    encoded,
    lanewise,
    operand,
    width,
)

ON_ANY = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "neg": "-a",
    "mov": "a",
    "cvta": "a",
    "selp": f"{operand(3)} & 1 ? a : b",
}
# {f} is the suffix of C's functions for the type. Approximate instructions are done exactly.
ON_FLOATS = {
    "fma": "fma{f}(a, b, c)",
    "div": "a / b",
    "abs": "fabs{f}(a)",
    "min": "fmin{f}(a, b)",
    "max": "fmax{f}(a, b)",
    "ex2": "exp2{f}(a)",
    "lg2": "log2{f}(a)",
    "rcp": "1 / a",
    "sqrt": "sqrt{f}(a)",
    "rsqrt": "1 / sqrt{f}(a)",
    "sin": "sin{f}(a)",
    "cos": "cos{f}(a)",
    "tanh": "tanh{f}(a)",
    "copysign": "copysign{f}(b, a)",
}
# A shift's count is a u32, whatever the instruction's type.
_SHIFT = f"(u32){operand(2)}"
ON_INTEGERS = {
    "mad": "a * b + c",
    # The host traps on a divisor of 0, and on the least integer over -1.
    "div": "!b ? -1 : b == -1 && a < 0 ? -a : a / b",
    "rem": "!b ? -1 : b == -1 && a < 0 ? 0 : a % b",
    "abs": "a < 0 ? -a : a",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "not": "~a",
    "shl": f"{_SHIFT} < WIDTH ? a << {_SHIFT} : 0",
    "shr": f"{_SHIFT} < WIDTH ? a >> {_SHIFT} : -(a < 0)",
    "popc": "__builtin_popcountl(a)",
    "clz": "a ? __builtin_clzl(a) - 64 + WIDTH : WIDTH",
    "prmt": "permute_bytes(a, b, c)",
    "lop3": f"apply_truth_table(a, b, c, {operand(4)})",
    "bfi": f"insert_bits(a, b, c, {operand(4)})",
    "bfe": """({
        u8 start = b, length = c;
        !length                   ? 0
        : start >= WIDTH          ? -(a < 0)
        : start + length >= WIDTH ? a >> start
                                  : (Value)(a << (WIDTH - start - length)) >> (WIDTH - length);
    })""",
}
# Those that end in "u" hold when an input is NaN; the last four are for unsigned integers.
COMPARISONS = {
    "eq": "a == b",
    "ne": "a < b || a > b",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    "equ": "!(a < b || a > b)",
    "neu": "a != b",
    "ltu": "!(a >= b)",
    "leu": "!(a > b)",
    "gtu": "!(a <= b)",
    "geu": "!(a < b)",
    "num": "a == a && b == b",
    "nan": "a != a || b != b",
    "lo": "a < b",
    "ls": "a <= b",
    "hi": "a > b",
    "hs": "a >= b",
}
NAMES = (*ON_ANY, *ON_FLOATS, *ON_INTEGERS, "setp", "shf")


def formula(operation: str, kind: str) -> str:
    if operation in ON_ANY:
        return ON_ANY[operation]
    if kind in FLOATS:
        return ON_FLOATS[operation].format(f="" if kind == "f64" else "f")
    return ON_INTEGERS[operation]


def with_nan(form: Form, expression: str) -> str:
    """With .NaN, a minimum or a maximum passes NaN on."""
    return f"a != a || b != b ? NAN : {expression}" if form.has("NaN") else expression


def _funnel_shift(form: Form) -> str:
    count = "(c & 31)" if form.has("wrap") else "(c < 32 ? c : 32)"
    both = "((u64)b << 32 | a)"
    return f"{both} << {count} >> 32" if form.has("l") else f"{both} >> {count}"


def _result(form: Form, kind: str) -> tuple[str, str]:
    """The result's type and formula."""
    if form.name == "setp":
        return "pred", COMPARISONS[form.modifiers[0]]
    if form.name == "shf":
        return kind, _funnel_shift(form)
    if form.has("wide"):
        doubled = f"{kind[0]}{2 * width(kind)}"
        return doubled, f"({doubled})a * b" + (f" + {operand(3)}" if form.name == "mad" else "")
    if form.has("hi"):
        return kind, "((__int128)a * b >> WIDTH)" + (" + c" if form.name == "mad" else "")
    return kind, with_nan(form, formula(form.name, kind))


def calculate(form: Form) -> str:
    form.refuse("sat", "relu", "cc", "xorsign", "rz", "rm", "rp", "and", "or", "xor")
    whole = form.types[-1]
    if form.name in ("mov", "selp"):
        # These pass bits on as they are, even those of a NaN.
        whole = "pred" if whole == "pred" else f"b{width(whole)}"
    kind, flush = whole.removesuffix("x2"), form.has("ftz")
    result_kind, expression = _result(form, kind)

    def element(shift: int) -> str:
        inputs = "".join(
            f"Value {name} = {decoded(kind, f'{operand(index)} >> {shift}', flush)};"
            for index, name in zip(range(1, form.register_count), "abc", strict=False)
        )
        return f"({{ {inputs} (u64){encoded(result_kind, expression, flush)} << {shift}; }})"

    elements = map(element, range(0, width(whole), width(kind)))
    return f"""
        typedef {c_type(kind)} Value;
        enum {{ WIDTH = {width(kind)} }};
        {lanewise(" | ".join(elements))}"""


def move(form: Form) -> str:
    """Copies a register, packs a vector into one, or unpacks one into a vector."""
    parts = form.register_count - 1
    if parts == 1:
        return calculate(form)
    bits = width(form.types[0]) // parts
    if form.shape[0] == 1:
        placed = (f"(u64)(u{bits}){operand(1 + part)} << {part * bits}" for part in range(parts))
        return lanewise(" | ".join(placed))
    return f"""
        EACH_ACTIVE_LANE for (int part = 0; part < {parts}; part++)
          {operand("part")} = (u{bits})({operand(parts)} >> part * {bits});"""
