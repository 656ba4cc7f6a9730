"""Turns a kernel's parsed PTX into the tables that the machine runs."""

import re
from ctypes import c_char_p, c_int32, c_uint64

from tests.virtual_gpu import handlers, instructions, ptx
from tests.virtual_gpu.instructions.form import Form
from tests.virtual_gpu.library import (
    SHARED_BASE,
    SPECIAL_REGISTERS,
    Flow,
    Instruction,
    Kernel,
    Parameter,
)

NAMED_CONSTANTS = {"global_smem": SHARED_BASE, "%tid.y": 0, "%tid.z": 0}
CONTROL = {
    "bra": Flow.BRANCH,
    "bra.uni": Flow.BRANCH,
    "bar.sync": Flow.BARRIER,
    "barrier.sync": Flow.BARRIER,
    "ret": Flow.EXIT,
    "exit": Flow.EXIT,
}
# Another special register, a negated predicate, a second result, or a sum.
UNKNOWN_OPERAND = re.compile(r"%[a-z_]{3,}|!|.*[|+]")


class Registers(dict[str, int]):
    """The number of each word's register. A word that is new gets the next one."""

    def __missing__(self, word: str) -> int:
        if UNKNOWN_OPERAND.match(word):
            raise NotImplementedError(f"the virtual GPU lacks the operand {word}")
        return self.setdefault(word, len(self))


def _flow(mnemonic: str) -> Flow:
    whole_warp = mnemonic.startswith(instructions.WHOLE_WARP)
    return CONTROL.get(mnemonic, Flow.WHOLE_WARP if whole_warp else Flow.PLAIN)


def _constants(entry: ptx.Entry) -> dict[str, int]:
    words = {word for each in entry.statements for operand in each.operands for word in operand}
    values = {word: NAMED_CONSTANTS.get(word, ptx.literal(word)) for word in sorted(words)}
    return {word: value for word, value in values.items() if value is not None}


def assemble(entry: ptx.Entry, kernel: Kernel) -> None:
    """Fills `kernel` in. Every operand becomes a register, so a handler has one kind to read."""
    constants = _constants(entry)
    preset = *SPECIAL_REGISTERS, *entry.parameters, *constants
    registers = Registers((word, number) for number, word in enumerate(preset))
    forms = [
        Form(each.mnemonic, tuple(map(len, each.operands)), entry.capability)
        for each in entry.statements
    ]
    addresses = handlers.addresses({form for form in forms if form.mnemonic not in CONTROL})

    code = (Instruction * len(forms))()
    operands: list[int] = []
    lines: dict[str, int] = {}
    for instruction, statement, form in zip(code, entry.statements, forms, strict=True):
        instruction.flow = _flow(statement.mnemonic)
        instruction.line = lines.setdefault(statement.line, len(lines))
        instruction.guard = registers[statement.guard.lstrip("!")] if statement.guard else -1
        instruction.guard_negated = statement.guard.startswith("!")
        if instruction.flow == Flow.BRANCH:
            instruction.target = entry.labels[statement.operands[0][0]]
        elif form in addresses:
            instruction.handler = addresses[form]
            instruction.first_operand = len(operands)
            operands += [registers[word] for operand in statement.operands for word in operand]

    written = ptx.written_through(entry)
    parameters = [Parameter(size, name in written) for name, size in entry.parameters.items()]
    kernel.name = entry.name.encode()
    kernel.lines = (c_char_p * len(lines))(*map(str.encode, lines))
    kernel.code = code
    kernel.operands = (c_int32 * len(operands))(*operands)
    kernel.parameters = (Parameter * len(parameters))(*parameters)
    kernel.constants = (c_uint64 * len(constants))(*constants.values())
    kernel.parameter_count = len(parameters)
    kernel.constant_count = len(constants)
    kernel.register_count = len(registers)
    kernel.threads = entry.threads
