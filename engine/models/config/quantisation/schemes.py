"""The ways in which a matrix can be stored, and the rules that say which one a module has."""

import re
from dataclasses import dataclass
from typing import Literal

from ....checkpoint.text_model import spellings

Layout = Literal[
    "fp8", "fp8_at_load", "awq", "gptq", "gptq_v2", "pack-quantized", "mxfp4",
    "nvfp4-pack-quantized", "modelopt_nvfp4",
]  # fmt: skip


@dataclass(frozen=True)
class Scheme:
    """How one quantised matrix is stored."""

    layout: Layout
    # The columns that share a scale (0 is all of them), and the rows.
    group: int = 0
    block_rows: int = 1
    # A group's columns are not consecutive.
    reordered: bool = False
    # False where the checkpoint stores no zeros, which are then 8.
    has_zeros: bool = True
    # FP8 weights meet FP8 inputs, on a GPU that can.
    rounds_inputs: bool = False

    @property
    def is_fp8(self) -> bool:
        return self.layout in ("fp8", "fp8_at_load")

    @property
    def is_nvfp4(self) -> bool:
        return self.layout in ("nvfp4-pack-quantized", "modelopt_nvfp4")


@dataclass(frozen=True)
class Subtrees:
    """Matches these modules and all within them. Hundreds of patterns would slow the start."""

    names: frozenset[str]

    def match(self, module: str) -> bool:
        while module and module not in self.names:
            module = module.rpartition(".")[0]
        return bool(module)


# A pattern is for the start of a module's name. None leaves the module unquantised.
SchemeRule = tuple[re.Pattern[str] | Subtrees, Scheme | None]
EVERY = re.compile("")
HEAD = "lm_head"
PLAIN_HEAD: SchemeRule = Subtrees(frozenset({HEAD})), None


@dataclass(frozen=True)
class Quantisation:
    """A checkpoint's schemes. The first rule that matches a module gives its own."""

    rules: tuple[SchemeRule, ...] = ()

    def scheme(self, module: str) -> Scheme | None:
        names = spellings(module)
        return next((each for pattern, each in self.rules if any(map(pattern.match, names))), None)

    @property
    def stages_inputs(self) -> bool:
        """Whether some matmul's inputs are rounded or reordered first, which takes scratch."""
        return any(each.rounds_inputs or each.reordered for _, each in self.rules if each)
