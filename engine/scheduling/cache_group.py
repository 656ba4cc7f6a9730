"""The interface of a cache for layers that do not keep every position's keys."""

from abc import ABC, abstractmethod

from ..plan import ForwardPlan
from .blocks import BlockPool
from .sequence_group import Sequence, SequenceGroup, Stem


class CacheGroup(ABC):
    """The accounts of the blocks that one kind of layer holds beside the main pages."""

    # Whether a row can go on from any position, and within the step that brought it up to date.
    is_paged = True
    # How many of its own tokens a sequence may compute again in one step.
    longest_catch_up = 2**31

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool.blocks
        # What each running stem and sequence holds. A negative entry has been given up.
        self.held: dict[Stem | Sequence, list[int]] = {}

    @abstractmethod
    def begin_step(self) -> None:
        """Frees what only the last step needed."""

    @abstractmethod
    def usable_prefix(self, digests: list[bytes]) -> int:
        """How many of these pages, whose keys are all cached, a stem can start after."""

    @abstractmethod
    def blocks_needed(self, group: SequenceGroup, stem: Stem, own: list[int], headroom: int) -> int:
        """For sequences with that many pages of their own, and for the stem if it is new."""

    @abstractmethod
    def most_blocks(self, stem_length: int, beams: int, own_pages: int) -> int:
        """What a beam search needs when it runs alone, with nothing from the prefix cache."""

    @abstractmethod
    def place_stem(self, group: SequenceGroup, stem: Stem, matched: int) -> None:
        """Takes a stem's blocks. `matched` of its pages were seen before; fewer may be used."""

    @abstractmethod
    def start(self, group: SequenceGroup, stem: Stem, sequence: Sequence, takes_tail: bool) -> None:
        """Takes a sequence's room."""

    @abstractmethod
    def chunk_end(self, stem: Stem, end: int) -> int:
        """How far towards `end` the stem may be computed in this step."""

    @abstractmethod
    def add_span(
        self, plan: ForwardPlan, group: SequenceGroup, stem: Stem, own: Sequence | None, span: range
    ) -> None:
        """Tells the device where a span of the stem's, or of a sequence's own, reads and writes."""

    def is_settled(self, stem: Stem) -> bool:
        """Whether its sequences can start from it in this step."""
        return True

    def make_way(self, group: SequenceGroup, stem: Stem, sequence: Sequence) -> int:
        """Frees what the sequence has outgrown. Returns the blocks that another page needs."""
        return 0

    def grow(self, sequence: Sequence) -> None:
        """Follows the sequence's gain of a page."""

    def row_pages(self, stem: Stem) -> list[int]:
        """What a new row must be told besides the stem's pages."""
        return []

    def publish(self, sequence: Sequence, digests: list[bytes]) -> None:
        """Lets later prompts find the sequence's own whole pages, which have those digests."""

    def release(self, holder: Stem | Sequence) -> None:
        self.pool.release([each for each in self.held.pop(holder) if each >= 0])

    def withdraw(self, stem: Stem) -> None:
        """Lets no later prompt find what the stem holds."""
        self.pool.withdraw(self.held[stem])
