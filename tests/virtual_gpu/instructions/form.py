"""An instruction apart from its registers, which is all that its handler depends on."""

import re
from typing import NamedTuple

from tests.virtual_gpu.instructions.values import FLOATS, INTEGERS


class Form(NamedTuple):
    """A handler gets the operands as one list of registers: a vector has one for each element,
    and an address has its base and its offset."""

    mnemonic: str  # As "ld.global.v4.b32".
    shape: tuple[int, ...]  # How many registers each operand has, as (4, 2).
    capability: int

    @property
    def name(self) -> str:
        return self.mnemonic.partition(".")[0]

    @property
    def modifiers(self) -> list[str]:
        return self.mnemonic.split(".")[1:]

    @property
    def types(self) -> list[str]:
        return [each for each in self.modifiers if each.removesuffix("x2") in INTEGERS | FLOATS]

    @property
    def register_count(self) -> int:
        return sum(self.shape)

    def has(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def numbers(self, pattern: str) -> list[int]:
        """What the pattern's groups hold in the modifier that it matches; empty if none does."""
        matches = filter(None, (re.fullmatch(pattern, each) for each in self.modifiers))
        return [int(number) for match in matches for number in match.groups()]

    def refuse(self, *modifiers: str) -> None:
        """For modifiers that would change the result, and that the writer ignores."""
        if found := set(modifiers) & set(self.modifiers):
            raise LookupError(*found)
