"""Reads what ptxas made of each kernel that is launched: its spills, loops and waves."""

import math
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton

# A step of up to this many tokens may be all decoding.
_DECODE_ROWS = 256
_SPILL = re.compile(r"\b(LDL|STL)\b")
# Of a multiprocessor. It sets 1 KiB of shared memory aside for each program.
_REGISTERS, _RESERVED_BYTES = 2**16, 1024


class Code(NamedTuple):
    instructions: list[str]
    registers: int
    stack_bytes: int

    def loops(self, marked: str = "") -> list[list[str]]:
        """Of the loops that have an instruction with that text, the innermost."""
        code = self.instructions
        jumps = ((re.search(r"BRA.*0x([0-9a-f]+)", line), end) for end, line in enumerate(code))
        spans = [(int(jump[1], 16) // 16, end) for jump, end in jumps if jump]
        spans = [(start, end) for start, end in spans if start < end]
        spans = [(start, end) for start, end in spans if marked in "".join(code[start:end])]
        return [
            code[start : end + 1]
            for start, end in spans
            if not any(start <= other < other_end < end for other, other_end in spans)
        ]

    @property
    def spills_by_loop(self) -> list[int]:
        """The stack's loads and stores in each innermost loop; if any multiplies, only in those."""
        loops = self.loops("MMA") or self.loops()
        return [len(_SPILL.findall("\n".join(loop))) for loop in loops]


class Launch(NamedTuple):
    kernel: Any
    programs: int
    rows: int

    @property
    def name(self) -> str:
        return f"{self.kernel.name} {list(self.constants.values())}"

    @property
    def constants(self) -> dict[str, Any]:
        source = self.kernel.src
        named = {source.fn.arg_names[at]: value for (at,), value in source.constants.items()}
        return {name: value for name, value in named.items() if name.isupper()}

    @property
    def code(self) -> Code:
        return _disassembled(self.kernel.asm["cubin"])

    @property
    def is_for_decoding(self) -> bool:
        return self.rows <= _DECODE_ROWS

    @property
    def is_serialised(self) -> bool:
        """Whether ptxas says that it made a wgmma wait where the kernel did not ask it to."""
        ptx = self.kernel.asm["ptx"]
        return "wgmma" in ptx and bool(
            re.search("serialized|wait is injected", _ptxas_remarks(ptx))
        )

    @property
    def waves(self) -> float:
        """Its programs, over those that the card can hold at once."""
        card: Any = torch.cuda.get_device_properties(0)
        needs = self.kernel.metadata
        memory = card.shared_memory_per_block_optin + _RESERVED_BYTES
        registers = -(-self.code.registers // 8) * 8 * 32 * needs.num_warps
        each = min(memory // (needs.shared + _RESERVED_BYTES), _REGISTERS // registers)
        return self.programs / (each * card.multi_processor_count)

    @property
    def has_a_thin_wave(self) -> bool:
        return self.kernel.name == "_linear" and self.is_for_decoding and 1 < self.waves < 1.5


@contextmanager
def recorded() -> Iterator[list[Launch]]:
    launches, plain = [], triton.JITFunction.run

    def run(function: Any, *args: Any, grid: tuple[int, ...], **options: Any) -> Any:
        kernel = plain(function, *args, grid=grid, **options)
        launches.append(Launch(kernel, math.prod(grid), len(args[0])))
        return kernel

    with patch.object(triton.JITFunction, "run", run):
        yield launches


@cache
def _disassembled(cubin: bytes) -> Code:
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", text)[0])
    return Code(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", text), registers, stack)


@cache
def _ptxas_remarks(ptx: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--fmad=false", "-arch=sm_90a", "a.ptx"]
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stderr
