"""A job as the scheduler sees it: sequences that grow from one stem."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from ..plan import PAGE_SIZE, STILL_ON_DEVICE, PlacedImage
from .adapter_slots import Adapter
from .pages import salted

# A call within both of these is small: it may pass a large one.
FEW_SEQUENCES = 16
_SHORT_PROMPT = 1024
# Shared, as a draft is never changed in place.
NO_DRAFT: list[int] = []


class Learner(Protocol):
    """Is told how its drafts fared."""

    def learn(self, proposed: int, accepted: int) -> None: ...


class Guesser(Learner, Protocol):
    """Guesses one sequence's next tokens on the host. A wrong guess only costs time."""

    def propose(
        self, output_ids: list[int], assumed: list[int], unseen: int, most: int, to_beat: float
    ) -> list[int]:
        """At most `most` tokens to follow `output_ids`, then its last draft if that is still
        `assumed`, and then `unseen` (0 or 1) unknown ones. None unless they should yield more than
        `to_beat` tokens a step."""


@dataclass(slots=True, eq=False)
class Sequence:
    """One choice or beam as the scheduler sees it: its output so far, its row and its pages."""

    index: int
    output_ids: list[int] = field(default_factory=list)
    # Outputs planned so far. The host runs ahead of the device, so it may pass `output_ids`.
    drawn: int = 0
    finished: bool = False
    # Only a sequence with one can have drafts of any kind.
    guesser: Guesser | None = None

    # The rest means something only while it runs.
    row: int = -1
    # Positions whose keys and values are in the cache, or will be when the planned steps have run.
    computed: int = 0
    # Its own pages, from the one in which the stem ends.
    pages: list[int] = field(default_factory=list)
    # No other sequence holds the start of its first page, so later prompts can use its pages.
    contiguous: bool = False
    # In the step that was planned last: the index of its last token, and the draft after that.
    hidden: int = 0
    draft: list[int] = field(default_factory=lambda: NO_DRAFT)
    # The draft that its draws on the device are checking.
    checked: list[int] = field(default_factory=lambda: NO_DRAFT)
    # Where each of those two came from.
    drafted_by: Learner | None = None
    checked_for: Learner | None = None
    # Computed positions that were guesses then, and so are not yet in its recurrent state.
    lag: int = 0
    # `computed`, for a smaller model that drafts.
    drafter_computed: int = 0

    def accept(self, count: int) -> None:
        """Follows `output_ids`, which has gained `count` tokens of the checked draft, and one more.

        A step that was planned meanwhile holds those tokens too, as far as it reaches. The sequence
        draws from the last of them, and has a draft there only if all of this one was right.
        """
        if self.drawn > len(self.output_ids) - count:
            reaches = count <= len(self.draft)
            self.hidden += count
            self.draft = self.draft[count:] if count == len(self.checked) else NO_DRAFT
            count -= not reaches
        self.drawn += count
        self.computed += count
        self.lag += count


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
    # Whether a sequence has taken the room that the stem leaves in its last page.
    tail_taken: bool = False
    drafter_computed: int = 0
    # The last stem that it was compared with, and how many leading positions they share.
    neighbour: tuple[list[int], int] | None = None
    # Of `tokens` and `pages`, kept here since every step reads them. -1 if it has no page.
    length: int = field(init=False)
    first_page: int = -1

    def __post_init__(self) -> None:
        self.length = len(self.tokens)


@dataclass(frozen=True, repr=False)
class Prompt:
    """A prompt's tokens, and all else that decides its keys and values or who may find them."""

    token_ids: list[int]
    # Part of every digest in the prefix cache.
    salt: bytes = b""
    # The longest sequence that takes LongRoPE's short factors, or 0.
    short_context: int = 0
    # In order. The last token is in none.
    images: tuple[PlacedImage, ...] = ()
    adapter: Adapter | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    def marks(self) -> dict[int, bytes]:
        """By page, the images that start there. Token ids alone do not tell two images apart."""
        marks: dict[int, bytes] = {}
        for image in self.images:
            page, place = divmod(image.start, PAGE_SIZE)
            marks[page] = marks.get(page, b"") + bytes([place]) + image.digest
        return marks


class Call:
    """The groups of one caller's prompts, which count together for fairness."""

    def __init__(self, sequences: int, prompt_tokens: int) -> None:
        self.is_small = sequences <= FEW_SEQUENCES and prompt_tokens <= _SHORT_PROMPT
        # Sequences, over all its groups.
        self.running = 0
        self.most_running = sequences
        # It waits for its reader, or for a long mask, and is the first to give up its room.
        self.is_paused = False


class SequenceGroup:
    """The sequences that grow from one prompt: its choices, or its beams."""

    # Every step reads these for every group, and past 30 attributes Python keeps a slow dict.
    __slots__ = (
        "_short_context",
        "adapter",
        "cached_tokens",
        "call",
        "digests",
        "draw_limit",
        "images",
        "is_held",
        "is_spoilt",
        "last_position",
        "lockstep",
        "marks",
        "max_tokens",
        "number",
        "outgrown",
        "prompt",
        "rope_offset",
        "running",
        "salt",
        "size",
        "stem",
        "unscored",
        "waiting",
    )  # fmt: skip

    def __init__(
        self, call: Call, prompt: Prompt, max_tokens: int, sequences: list[Sequence], lockstep: bool
    ) -> None:
        self.call = call
        self.prompt = prompt.token_ids
        self.last_position = len(prompt) - 1
        self.max_tokens = max_tokens
        self.size = len(sequences)
        # Beams start, step and are preempted together.
        self.lockstep = lockstep
        self.waiting = deque(sequences)
        self.running: list[Sequence] = []
        # The host has work to do before its next draws, so it neither starts nor advances.
        self.is_held = False
        # What it has computed may be wrong, so it must be preempted.
        self.is_spoilt = False
        self.stem: Stem | None = None
        self.salt, self.marks = prompt.salt, prompt.marks()
        self.images, self.adapter = prompt.images, prompt.adapter
        self.digests: list[bytes] = []
        self.number = -1
        # What the prefix cache had of its prompt when it first started.
        self.cached_tokens: int | None = None
        # The prompt positions whose hidden states are still to be scored.
        self.unscored = range(0)

        # Under LongRoPE, sequences that reach this many outputs leave, and wait in `outgrown`.
        self.draw_limit = max_tokens
        self.outgrown: list[Sequence] = []
        self.rope_offset = prompt.images[-1].rope_offset if prompt.images else 0
        self._short_context = short_context = prompt.short_context
        if len(prompt) <= short_context:
            self.draw_limit = min(max_tokens, short_context - len(prompt) + 1)
        elif short_context:
            self.take_long_rope()

    def take_long_rope(self) -> None:
        """Switches to LongRoPE's long factors. Every key changes, so the group must hold none."""
        self.draw_limit, self.rope_offset = self.max_tokens, self._short_context
        self.salt, self.digests = salted(self.salt, b"long rope"), []
        self.waiting += self.outgrown
        self.outgrown = []

    def common_tokens(self) -> list[int]:
        if self.size == 1 and not self.lockstep:
            return self.prompt + self.waiting[0].output_ids
        return self.prompt

    def tokens(self, sequence: Sequence, start: int, end: int) -> list[int]:
        prompt_length = len(self.prompt)
        known = self.prompt[start:end]
        known += sequence.output_ids[max(start - prompt_length, 0) : max(end - prompt_length, 0)]
        return known + [STILL_ON_DEVICE] * (end - start - len(known))

    def pages_needed(self, sequence: Sequence, stem_length: int) -> int:
        """Own pages for all its tokens, the one in flight included."""
        last_position = self.last_position + sequence.drawn
        return last_position // PAGE_SIZE - stem_length // PAGE_SIZE + 1
