"""RunPod's limits on chunks and on a whole result, and cutting a stream to size."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from prong.engine.errors import RequestError
from prong.engine.request import ChoiceDelta
from prong.jobs import limits

_WRAPPER_BYTES = len('{"output":[]}')
CHUNK_ROOM = limits.MAX_CHUNK_BYTES - _WRAPPER_BYTES
# The bytes that one character can take in JSON.
_MOST_ESCAPED = len(r"\u0000")


def posted_bytes(value: Any) -> int:
    """The size of `value` in a list that is posted. Raises on a lone surrogate."""
    return len(orjson.dumps(value)) + len(",")


def result_room() -> int:
    """The bytes that a job's result may take, which is the list of all its yields."""
    return limits.MAX_RESULT_BYTES - _WRAPPER_BYTES


def postable(chunk: Any, is_streamed: bool) -> orjson.Fragment:
    """A chunk as JSON text, which the queue need not write again.

    Raises RequestError for a whole answer, or a chunk that cannot be cut, that is too large.
    """
    text = orjson.dumps(chunk)
    if len(text) + len(",") > (CHUNK_ROOM if is_streamed else result_room()):
        problem = too_large("one chunk would pass RunPod's limit", limits.MAX_CHUNK_BYTES)
        raise RequestError("output", problem if is_streamed else result_problem())
    return orjson.Fragment(text)


def result_problem() -> str:
    return too_large("the answer would pass RunPod's limit", limits.MAX_RESULT_BYTES)


def too_large(problem: str, limit: int) -> str:
    return f"{problem} of {limit // 10**6} MB; lower n, max_tokens, logprobs or prompt_logprobs"


def surely_fit(deltas: list[ChoiceDelta], room: int) -> bool:
    """Whether their native chunk needs no measuring. Nothing bounds a logprob's token's text."""
    for delta in deltas:
        if delta.logprobs or delta.prompt_logprobs or delta.finish_reason:
            return False
        room -= _MOST_ESCAPED * delta.size
    return room >= 0


def pieces(deltas: Iterable[ChoiceDelta], room: int) -> Iterator[list[ChoiceDelta]]:
    """Lists whose `size` fits `room` where it can. None holds an index twice."""
    piece: list[ChoiceDelta] = []
    left = room
    for delta in deltas:
        size = delta.size
        if piece and size > left:
            yield piece
            piece, left = [], room
        if size > room and (halves := delta.halves()):
            for half in halves:
                yield from pieces([half], room)
        else:
            piece.append(delta)
            left -= size
    if piece:
        yield piece
