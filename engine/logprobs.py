"""Tokens' logprobs, packed as bytes.

As Python objects they would take fifteen times the memory, and the garbage collector's walks over
them would hold up every stream.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from struct import Struct
from typing import Any, NamedTuple

# A token id and its logprob.
ENTRY = Struct("<if")
# The id of an entry that is not there: a missing alternative, or a prompt's first token.
ABSENT = -1
_ROWS_AT_ONCE = 128


class TokenLogprob(NamedTuple):
    """One row of `Logprobs`, unpacked: a token, its logprob and its alternatives."""

    token_id: int
    logprob: float
    # (token id, logprob), most likely first.
    top: tuple[tuple[int, float], ...] = ()


@dataclass(slots=True, repr=False)
class Logprobs:
    """A row for each of a run of tokens: its own entry, then `alternatives` more."""

    alternatives: int
    packed: bytearray = field(default_factory=bytearray)

    @classmethod
    def of_prompt(cls, alternatives: int) -> "Logprobs":
        """A prompt's logprobs so far: the first token's row, which has none and reads as None."""
        return cls(alternatives, bytearray(ENTRY.pack(ABSENT, 0) * (1 + alternatives)))

    @property
    def entries(self) -> int:
        return len(self.packed) // ENTRY.size

    def append(self, token_id: int, logprob: float, top: bytes) -> None:
        self.packed += ENTRY.pack(token_id, logprob) + top

    def copy(self) -> "Logprobs":
        return Logprobs(self.alternatives, self.packed.copy())

    def __len__(self) -> int:
        return self.entries // (1 + self.alternatives)

    def __getitem__(self, rows: slice) -> "Logprobs":
        start, stop, _ = rows.indices(len(self))
        size = ENTRY.size * (1 + self.alternatives)
        return Logprobs(self.alternatives, self.packed[start * size : stop * size])

    def columns(self) -> Iterator[tuple[list[int], list[Any]]]:
        """The ids and the logprobs of its entries, for a few rows at a time."""
        size = _ROWS_AT_ONCE * ENTRY.size * (1 + self.alternatives)
        for start in range(0, len(self.packed), size):
            part = memoryview(self.packed[start : start + size])
            yield part.cast("i")[::2].tolist(), part.cast("f")[1::2].tolist()

    def __iter__(self) -> Iterator[TokenLogprob | None]:
        entries = ENTRY.iter_unpack(self.packed)
        for (token_id, logprob), *top in zip(*[entries] * (1 + self.alternatives), strict=True):
            if top and top[-1][0] == ABSENT:
                top = [entry for entry in top if entry[0] != ABSENT]
            yield None if token_id == ABSENT else TokenLogprob(token_id, logprob, tuple(top))
