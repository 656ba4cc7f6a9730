"""Dynamic beam allocation (Post and Vilar, 2018): beams at every stage of the required phrases."""

from collections import defaultdict
from collections.abc import Generator

from ..constraints.phrases import PhraseProgress
from ..plan import Candidate, Candidates


def select_by_bank(
    listed: Candidates, parents: list[PhraseProgress], width: int, last_step: bool
) -> Generator[None, None, Candidates]:
    """Selects the beams that go on, furthest stage first, and those that end with every phrase.

    It yields between candidates.
    """
    progress: dict[Candidate, PhraseProgress] = {}
    for candidate in listed.finishing + listed.unfinished:
        progress[candidate] = parents[candidate.beam].after(candidate.token)
        yield
    if last_step:
        ending = listed.finishing + listed.unfinished
        return Candidates([], [each for each in ending if progress[each].complete])

    banks: dict[int, list[Candidate]] = defaultdict(list)
    for candidate in sorted(listed.unfinished, reverse=True):
        banks[progress[candidate].bank].append(candidate)
    yield
    # Each bank's best, then each one's second, and so on, the furthest bank first.
    turns = sorted((rank, -bank) for bank in banks for rank in range(len(banks[bank][:width])))
    chosen = [banks[-bank][rank] for rank, bank in turns[:width]]
    chosen.sort(key=lambda each: -progress[each].stage)
    return Candidates(chosen, [each for each in listed.finishing if progress[each].complete])
