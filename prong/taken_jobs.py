"""The jobs in a poll's reply. One that Python cannot read must not take the others with it."""

import asyncio
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from prong.engine.errors import RequestError
from prong.field_types import read_json

logger = logging.getLogger(__name__)

# The next bracket that is outside any string.
_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{}])', re.DOTALL)
# The job, its input and an OpenAI call's body: enough to tell what form its error must take.
_OUTLINE_DEPTH = 3


class TakenJob(NamedTuple):
    id: str
    # With a `refusal`, only its outer levels.
    envelope: dict[str, Any]
    refusal: RequestError | None = None


async def read_jobs(reply: bytes) -> list[TakenJob]:
    """`reply` is the JSON of one job, or of a list of them."""
    listed = reply if reply.lstrip().startswith(b"[") else b"[%b]" % reply
    try:
        read = [(envelope, None) for envelope in read_json(listed, "input") if envelope]
    except RequestError:
        # This is Python's own loop over every bracket, which would hold up the running streams.
        return _with_ids(await asyncio.to_thread(_read_apart, listed))
    return _with_ids(read)


def _with_ids(read: Sequence[tuple[Any, RequestError | None]]) -> list[TakenJob]:
    jobs = []
    for envelope, refusal in read:
        if isinstance(envelope, dict) and "id" in envelope:
            jobs.append(TakenJob(str(envelope["id"]), envelope, refusal))
        else:
            logger.error("RunPod sent a job with no id that can be read")
    return jobs


def _read_apart(listed: bytes) -> list[tuple[Any, RequestError | None]]:
    read: list[tuple[Any, RequestError | None]] = []
    for start, end in _containers(listed, depth=1):
        try:
            read.append((read_json(listed[start:end], "input"), None))
        except RequestError as refusal:
            read.append((_outline(listed[start:end]), refusal))
    return read


def _outline(text: bytes) -> Any:
    """Leaves out what json refuses: deep nesting, long integers and bytes that are not UTF-8."""
    kept, position = [], 0
    for start, end in _containers(text, _OUTLINE_DEPTH):
        kept.append(text[position:start])
        position = end
    outline = b"null".join([*kept, text[position:]]).decode(errors="replace")
    with suppress(ValueError):
        return json.loads(outline, parse_int=str)
    return None


def _containers(text: bytes, depth: int) -> Iterator[tuple[int, int]]:
    """Where each array or object begins and ends, of those that lie inside `depth` others."""
    level = start = position = 0
    while bracket := _BRACKET.match(text, position):
        position = bracket.end()
        if bracket[1] in b"[{":
            if level == depth:
                start = position - 1
            level += 1
        else:
            level -= 1
            if level == depth:
                yield start, position
