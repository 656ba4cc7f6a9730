"""A second kind of cache, for a model whose layers do not all keep every position's keys."""

from ..plan import ForwardPlan
from .pages import PagePool
from .sequence_group import Sequence, SequenceGroup, Stem


class CacheGroup:
    """This one is empty: every layer has full attention. Holdings are in each holder's `side`."""

    # Whether a draft can be taken back, and a row go on within the step that brought it up to date.
    is_paged = True
    # How many of its own tokens a sequence may compute again in one step.
    longest_catch_up = 2**31

    def __init__(self, size: int = 0) -> None:
        self.pool = PagePool(size)

    def begin_step(self) -> None:
        pass

    def usable_prefix(self, digests: list[bytes]) -> int:
        """How many of these pages, whose keys are all cached, a stem can start after."""
        return len(digests)

    def stem_cost(self, group: SequenceGroup, stem: Stem) -> int:
        return 0

    def sequence_cost(self, group: SequenceGroup, pages: int) -> int:
        """For a sequence with that many pages of its own."""
        return 0

    def most_own_pages(self, stem_length: int, beams: int) -> int:
        """What each of that many beams could ever hold."""
        return 2**31

    def has_room(self, cost: int, headroom: int) -> bool:
        return True

    def place_stem(self, group: SequenceGroup, stem: Stem, matched: int) -> None:
        """`matched` pages of it have been seen before, though it may start after fewer."""

    def start(self, group: SequenceGroup, stem: Stem, sequence: Sequence, takes_tail: bool) -> None:
        pass

    def make_way(self, group: SequenceGroup, stem: Stem, sequence: Sequence) -> bool:
        """Frees what the sequence has outgrown, and says whether it can have another page."""
        return True

    def grow(self, sequence: Sequence) -> None:
        pass

    def chunk_end(self, stem: Stem, end: int) -> int:
        return end

    def is_settled(self, stem: Stem) -> bool:
        """Whether its sequences can start from it in this step."""
        return True

    def add_span(
        self, plan: ForwardPlan, group: SequenceGroup, stem: Stem, own: Sequence | None, span: range
    ) -> None:
        pass

    def row_pages(self, stem: Stem) -> list[int]:
        """What a new row must be told besides the stem's pages."""
        return []

    def publish(self, sequence: Sequence, digests: list[bytes]) -> None:
        """Lets later prompts find the sequence's own whole pages, which have those digests."""

    def release(self, holder: Stem | Sequence) -> None:
        self.pool.release([each for each in holder.side if each >= 0])
        holder.side = []

    def withdraw(self, stem: Stem) -> None:
        self.pool.withdraw(stem.side)
