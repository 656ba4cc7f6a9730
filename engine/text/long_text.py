"""Tokenises a long text a window at a time: at once, it takes 240 bytes for each character."""

from collections.abc import Callable, Iterator
from typing import Any

from ..errors import RequestError

WINDOW_CHARS = 65_536
MAX_UNBROKEN_CHARS = 8 * WINDOW_CHARS
# Tokens. Near a window's edge they may differ from the whole text's; this far in, they have not
# been seen to, and the next window must agree on as many more.
_MARGIN = 32


def ids_by_window(encode: Callable[[str], Any], text: str, field: str) -> Iterator[list[int]]:
    """Runs of ids that join to the text's. `encode` gives an encoding with offsets."""
    start, size, done = 0, WINDOW_CHARS, 0
    window = encode(text[:size])
    while start + size < len(text):
        ids, place = window.ids, len(window) - 3 * _MARGIN
        if place > done:
            # Starting at a token keeps a run of digits, or of one letter, in step.
            next_start = start + window.token_to_chars(place)[0]
            following = encode(text[next_start : next_start + WINDOW_CHARS])
            seam = _find(following, next_start, _tokens(window, start, place + _MARGIN))
            if seam is not None:
                yield ids[done : place + _MARGIN]
                start, size, done, window = next_start, WINDOW_CHARS, seam, following
                continue
        if (size := 2 * size) > MAX_UNBROKEN_CHARS:
            problem = f"has over {MAX_UNBROKEN_CHARS:,} characters that cannot be tokenised apart"
            raise RequestError(field, f"{problem}; break up its longest run")
        window = encode(text[start : start + size])
    yield window.ids[done:]


def _tokens(window: Any, start: int, first: int) -> list[tuple[int, int]]:
    """`_MARGIN` tokens, each as its id and where it ends in the whole text."""
    ids = enumerate(window.ids[first : first + _MARGIN], first)
    return [(token_id, start + window.token_to_chars(at)[1]) for at, token_id in ids]


def _find(window: Any, start: int, tokens: list[tuple[int, int]]) -> int | None:
    ids = window.ids[: 3 * _MARGIN]
    places = (at for at, token_id in enumerate(ids) if token_id == tokens[0][0])
    ends_alike = (at for at in places if start + window.token_to_chars(at)[1] == tokens[0][1])
    return next((at for at in ends_alike if _tokens(window, start, at) == tokens), None)
