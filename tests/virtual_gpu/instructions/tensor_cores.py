"""mma, wgmma, ldmatrix and stmatrix, which native/machine/tensor_cores.c carries out."""

from tests.virtual_gpu.instructions.form import Form
from tests.virtual_gpu.instructions.values import width

FORMATS = {kind: kind.upper() for kind in ("f16", "bf16", "tf32", "e4m3", "e5m2")}


def _product(form: Form) -> str:
    """Declares `product`, with the rounding of the form's card."""
    form.refuse("block_scale", "m8n8k4")
    if form.types[0] != "f32":
        raise LookupError(form.types[0])
    left, right = form.types[1], form.types[2]
    columns, depth = form.numbers(r"m\d+n(\d+)k(\d+)")
    bits = width(left)
    block = min(depth, (256 if form.capability >= 90 else 128) // bits)
    narrow_sum = bits == 8 and (form.name == "wgmma" or form.capability == 89)
    return f"""
        static const Product product = {{
          .left_format = {FORMATS[left]}, .right_format = {FORMATS[right]}, .element_bits = {bits},
          .columns = {columns}, .depth = {depth},
          .block = {block}, .kept_bits = {13 if narrow_sum else 23},
        }};"""


def mma(form: Form) -> str:
    return f"{_product(form)} mma(warp, operands, &product);"


def wgmma(form: Form) -> str:
    """With 16-bit inputs, it ends with a flag for each input in shared memory: is it transposed?"""
    has_flags = width(form.types[1]) == 16

    def in_shared(flag_from_end: int) -> str:
        flag = f"OPERAND({form.register_count - flag_from_end})[0]"
        return f"{flag} ? SHARED_TRANSPOSED : SHARED" if has_flags else "SHARED"

    left = in_shared(2) if form.shape[1] == 1 else "REGISTERS"
    return f"{_product(form)} wgmma(warp, operands, &product, {left}, {in_shared(1)});"


def move_matrices(form: Form) -> str:
    if not form.has("m8n8"):
        raise LookupError(form.mnemonic)
    function = "load_matrices" if form.name == "ldmatrix" else "store_matrices"
    (count,) = form.numbers(r"x(\d)")
    return f"{function}(warp, operands, {count}, {int(form.has('trans'))});"
