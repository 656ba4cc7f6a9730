"""A job as the scheduler sees it: sequences that grow from one stem."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from prong.engine.plan import PAGE_SIZE, STILL_ON_DEVICE

# A job within both of these is small: it may pass a large one.
FEW_SEQUENCES = 16
_SHORT_PROMPT = 1024


class Drafter(Protocol):
    """Guesses one sequence's next tokens. A wrong guess costs time and changes nothing else."""

    def propose(self, output: list[int], unseen: int, most: int) -> list[int]:
        """At most `most` tokens to follow `output` and `unseen` (0 or 1) more, not yet known."""

    def learn(self, proposed: int, accepted: int) -> None: ...


@dataclass(slots=True, eq=False)
class Sequence:
    index: int
    output: list[int] = field(default_factory=list)
    # Outputs planned so far. The host runs ahead of the device, so this may exceed len(output).
    drawn: int = 0
    finished: bool = False
    drafter: Drafter | None = None

    # The rest means something only while it runs.
    row: int = -1
    # Positions whose keys and values are in the cache, or will be when the planned steps have run.
    computed: int = 0
    # Its own pages, from the one in which the stem ends.
    pages: list[int] = field(default_factory=list)
    # What it holds in the side cache.
    side: list[int] = field(default_factory=list)
    # No other sequence holds the start of its first page, so later prompts can use its pages.
    contiguous: bool = False


@dataclass(slots=True, eq=False)
class Stem:
    """The tokens that a group's sequences have in common, but for the last.

    Each sequence computes that last token itself, so a fork's first step is like any other.
    """

    tokens: list[int]
    pages: list[int]
    computed: int
    # The index, in any row, of a sequence's first own page.
    first_own_page: int
    side: list[int] = field(default_factory=list)
    # Whether a sequence has taken the room that the stem leaves in its last page.
    tail_taken: bool = False
    # The last stem that it was compared with, and how many leading positions they share.
    neighbour: tuple[list[int], int] | None = None


class Group:
    def __init__(
        self, prompt: list[int], max_tokens: int, sequences: list[Sequence], lockstep: bool
    ) -> None:
        self.prompt = prompt
        self.max_tokens = max_tokens
        self.size = len(sequences)
        self.is_small = self.size <= FEW_SEQUENCES and len(prompt) <= _SHORT_PROMPT
        # Beams start, step and are preempted together.
        self.lockstep = lockstep
        self.waiting = deque(sequences)
        self.running: list[Sequence] = []
        self.stem: Stem | None = None
        self.digests: list[bytes] = []
        self.number = -1
        # The prompt positions whose hidden states are still to be scored.
        self.unscored = range(0)

    def common_tokens(self) -> list[int]:
        if self.size == 1 and not self.lockstep:
            return self.prompt + self.waiting[0].output
        return self.prompt

    def tokens(self, sequence: Sequence, start: int, end: int) -> list[int]:
        prompt_length = len(self.prompt)
        known = self.prompt[start:end]
        known += sequence.output[max(start - prompt_length, 0) : max(end - prompt_length, 0)]
        return known + [STILL_ON_DEVICE] * (end - start - len(known))

    def pages_needed(self, sequence: Sequence, stem_length: int) -> int:
        """Own pages for all its tokens, the one in flight included."""
        last_position = len(self.prompt) + sequence.drawn - 1
        return last_position // PAGE_SIZE - stem_length // PAGE_SIZE + 1
