"""Which known field a caller most likely meant by a name that is not one."""

from functools import lru_cache

# Other libraries' names for a field. Ignoring one would cut an answer short, or let it run on.
_SYNONYMS = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}
# Other servers' own fields, which only happen to be a letter away from one of ours.
_NOT_SLIPS = frozenset({"top_a", "top_n", "mode", "speed", "step", "route"})
# A known name needs this many letters for one slip to leave it recognisable, and for two.
_LETTERS_FOR_SLIPS = (4, 10)


@lru_cache(maxsize=1024)
def near_names(name: str, known: frozenset[str]) -> tuple[str, ...]:
    """The nearest of the known names, if any is a slip or two away, case and separators aside."""
    if name in _NOT_SLIPS:
        return ()
    if _SYNONYMS.get(name) in known:
        return (_SYNONYMS[name],)
    given, letters = _letters(name), {each: _letters(each) for each in sorted(known)}
    for slips, least in enumerate((0, *_LETTERS_FOR_SLIPS)):
        near = tuple(
            each
            for each, own in letters.items()
            if len(own) >= least and _is_within(given, own, slips)
        )
        if near:
            return near
    return ()


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def _is_within(one: str, other: str, slips: int) -> bool:
    """Whether so many letters added, dropped, changed or swapped turn one into the other."""
    if not slips or abs(len(one) - len(other)) > slips:
        return one == other
    while one and one[0] == other[:1]:
        one, other = one[1:], other[1:]
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(*rest, slips - 1) for rest in rests)
