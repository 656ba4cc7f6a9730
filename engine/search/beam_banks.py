"""Dynamic beam allocation (Post and Vilar, 2018): beams at every stage of the required phrases."""

from collections import defaultdict
from collections.abc import Callable

from prong.engine.plan import Candidate


def allocate(
    candidates: list[Candidate], bank_of: Callable[[Candidate], int], width: int
) -> list[Candidate]:
    """Takes each bank's best, then each one's second, and so on, the furthest bank first."""
    banks: dict[int, list[Candidate]] = defaultdict(list)
    for candidate in sorted(candidates, key=lambda each: -each.score):
        banks[bank_of(candidate)].append(candidate)
    turns = sorted(
        (rank, -bank, candidate)
        for bank, members in banks.items()
        for rank, candidate in enumerate(members[:width])
    )
    return [candidate for _, _, candidate in turns[:width]]
