"""The jobs in a poll's reply. One that Python cannot read must not take the others with it."""

import asyncio
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from prong.engine.errors import RequestError
from prong.jobs.json_outline import container_spans, pruned
from prong.jobs.json_reading import has_many_values, read_json, read_json_async

logger = logging.getLogger(__name__)

# The job, its input and an OpenAI call's body: enough to tell what form its error must take. Where
# even that is large, the job alone, for its id.
_OUTLINE_DEPTHS = (3, 1)


class TakenJob(NamedTuple):
    """A job from the queue, with the `refusal` to fail it with if it could not be read."""

    id: str
    # With a `refusal`, only its outer levels.
    envelope: dict[str, Any]
    refusal: RequestError | None = None


async def read_jobs(reply: bytes) -> list[TakenJob]:
    """The jobs in `reply`, which is the JSON of one job or of a list of them."""
    listed = reply if reply.lstrip().startswith(b"[") else b"[%b]" % reply
    try:
        read = [(each, None) for each in await read_json_async(listed, "input") if each]
    except RequestError:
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
    for start, end in container_spans(listed.decode("latin-1"), depth=1):
        try:
            read.append((read_json(listed[start:end], "input"), None))
        except RequestError as refusal:
            read.append((_outline(listed[start:end]), refusal))
    return read


def _outline(job: bytes) -> Any:
    """Leaves out what json refuses: deep nesting, long integers and bytes that are not UTF-8."""
    for depth in _OUTLINE_DEPTHS:
        outline = pruned(job, depth).decode(errors="replace")
        with suppress(ValueError, RequestError):
            if not has_many_values(outline, "input"):
                return json.loads(outline, parse_int=str)
    return None
