"""The outline of a JSON text of any size, found without parsing it, a slice at a time."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_SLICE_CHARS = 1 << 19

_Chars = NDArray[np.uint8]


def running_counts(text: str) -> Iterator[tuple[int, int]]:
    """After each slice: about how many values have begun, and how many lists, objects and keys."""
    values, containers = 1, 0
    for _, chars in _outside_strings(text):
        values += int(np.count_nonzero(chars == ord(",")))
        containers += int(np.count_nonzero(_opens(chars) | (chars == ord(":"))))
        yield values, containers


def container_spans(text: str, depth: int) -> Iterator[tuple[int, int]]:
    """Where each list or object begins and ends, of those that lie inside `depth` others."""
    edges = []
    for start, is_bracket, depths in _depths(text):
        edges += (start + np.flatnonzero(is_bracket & (depths == depth))).tolist()
    return ((first, last + 1) for first, last in zip(edges[::2], edges[1::2], strict=False))


def pruned(data: bytes, depth: int) -> bytes:
    """The text with its lists and objects emptied, where they lie inside `depth` others."""
    chars = np.frombuffer(data, np.uint8)
    slices = _depths(data.decode("latin-1"))
    return b"".join(chars[at : at + len(own)][own <= depth].tobytes() for at, _, own in slices)


def _depths(text: str) -> Iterator[tuple[int, NDArray[np.bool_], NDArray[np.int32]]]:
    """Each slice's start, its brackets, and how many containers each character lies inside."""
    level = 0
    for start, chars in _outside_strings(text):
        opens, closes = _opens(chars), (chars == ord("]")) | (chars == ord("}"))
        levels = level + np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        yield start, opens | closes, levels - opens
        level = int(levels[-1])


def _opens(chars: _Chars) -> NDArray[np.bool_]:
    return (chars == ord("[")) | (chars == ord("{"))


def _outside_strings(text: str) -> Iterator[tuple[int, _Chars]]:
    """Each slice's start, and its characters with those of strings set to 0."""
    start, in_string = 0, False
    while start < len(text):
        part = text[start : start + _SLICE_CHARS].encode("latin-1", "replace")
        part = part.replace(b"\\\\", b"  ")
        # What a last backslash escapes is in the next slice.
        part = part.removesuffix(b"\\") or part
        chars = np.frombuffer(part.replace(b'\\"', b"  "), np.uint8)
        inside = np.logical_xor.accumulate(chars == ord('"')) ^ in_string
        yield start, chars * ~inside
        start, in_string = start + len(chars), bool(inside[-1])
