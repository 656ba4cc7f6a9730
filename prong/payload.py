"""RunPod's limits on a stream's chunks and on a job's whole result."""

from collections.abc import Iterator
from typing import Any

import orjson

from prong import limits
from prong.choices import Choice
from prong.engine.errors import RequestError
from prong.engine.request import ChoiceDelta
from prong.job import Job

_WRAPPER_BYTES = len('{"output":[]}')
_LEAST_ID_BYTES = len("0,")
_LEAST_LOGPROB_BYTES = len('{"token_id":0,"token":"","logprob":0.0},')
# For a token, on average.
_AMPLE_TEXT_BYTES = 8
CHUNK_ROOM = limits.MAX_CHUNK_BYTES - _WRAPPER_BYTES


def posted_bytes(value: Any) -> int:
    """The size of `value` in a list that is posted. Raises on a lone surrogate."""
    return len(orjson.dumps(value)) + len(",")


def fits_result(size: float) -> bool:
    """`size` is that of a job's result, which is the list of all its yields."""
    return size <= limits.MAX_RESULT_BYTES - _WRAPPER_BYTES


def check_result(size: float) -> None:
    """For an answer that is not streamed."""
    if not fits_result(size):
        raise _too_large("the answer would pass RunPod's limit", limits.MAX_RESULT_BYTES)


def check_chunk(size: int) -> None:
    """For a chunk that has been cut as small as it can be."""
    if size > CHUNK_ROOM:
        raise _too_large("one chunk would pass RunPod's limit", limits.MAX_CHUNK_BYTES)


def check_unsent(size: float) -> None:
    """For what a stream has gathered since its last chunk."""
    if size > limits.MAX_UNSENT_BYTES:
        raise _too_large("the stream's unsent part would pass the limit", limits.MAX_UNSENT_BYTES)


def _too_large(problem: str, limit: int) -> RequestError:
    advice = "lower n, max_tokens, logprobs or prompt_logprobs"
    return RequestError("output", f"{problem} of {limit // 10**6} MB; {advice}")


def certain_bytes(job: Job, prompt_tokens: int, max_tokens: int) -> int:
    """A lower bound on a job's whole answer, whatever the model says."""
    params = job.params
    if params.structure:
        tokens = 0
    elif params.ignore_eos and not (params.stop or params.content_stops or params.stop_token_ids):
        tokens = max_tokens
    else:
        tokens = min(params.min_tokens, max_tokens)
    choices = 1 if params.use_beam_search else params.n
    return choices * _least_bytes(job, tokens, prompt_tokens - 1)


def may_outgrow(job: Job, max_tokens: int) -> bool:
    """Whether the job could pass the limit while it generates, with so many tokens a choice."""
    tokens = job.params.n * max_tokens
    return _least_bytes(job, tokens, 0) + tokens * _AMPLE_TEXT_BYTES > limits.MAX_RESULT_BYTES


def least_bytes(job: Job, deltas: list[ChoiceDelta]) -> int:
    """A lower bound on what the deltas take once written."""
    tokens = sum(len(delta.token_ids) for delta in deltas)
    prompt_rows = sum(len(delta.prompt_logprobs) - 1 for delta in deltas if delta.prompt_logprobs)
    return _least_bytes(job, tokens, prompt_rows) + sum(len(delta.text) for delta in deltas)


def _least_bytes(job: Job, tokens: int, prompt_rows: int) -> int:
    token_bytes = _row_bytes(job.params.logprobs) + job.return_token_ids * _LEAST_ID_BYTES
    return tokens * token_bytes + prompt_rows * _row_bytes(job.params.prompt_logprobs)


def _row_bytes(top: int | None) -> int:
    return 0 if top is None else (1 + top) * _LEAST_LOGPROB_BYTES


def chunks(choices: list[Choice], room: int | None) -> Iterator[tuple[list[Choice], int]]:
    """Chunks and their sizes. Given `room`, each fits it and holds an index at most once."""
    size = posted_bytes(choices)
    if room is None or size <= room:
        yield choices, size
        return
    chunk: list[Choice] = []
    size = 0
    for choice in choices:
        for piece, piece_size in _pieces(choice, 0, sum(_lengths(choice)), room):
            if chunk and (size + piece_size > room or chunk[-1]["index"] == piece["index"]):
                yield chunk, size
                chunk, size = [], 0
            chunk.append(piece)
            size += piece_size
    yield chunk, size


def _lengths(choice: Choice) -> tuple[int, int, int]:
    """An entry is cut as one run: its prompt's rows, then its tokens, then its characters."""
    tokens = choice.get("token_ids") or choice.get("logprobs", ())
    return len(choice.get("prompt_logprobs", ())), len(tokens), len(choice["text"])


def _pieces(choice: Choice, start: int, end: int, room: int) -> Iterator[tuple[Choice, int]]:
    piece = _piece(choice, start, end)
    size = posted_bytes([piece])
    if size <= room or end - start <= 1:
        yield piece, size
    else:
        middle = (start + end) // 2
        yield from _pieces(choice, start, middle, room)
        yield from _pieces(choice, middle, end, room)


def _piece(choice: Choice, start: int, end: int) -> Choice:
    rows, tokens, chars = _lengths(choice)

    def part(key: str, offset: int) -> Any:
        return choice[key][max(start - offset, 0) : max(end - offset, 0)]

    if end == rows + tokens + chars:
        piece = {key: value for key, value in choice.items() if key != "prompt_logprobs"}
    else:
        tokens_to_come = min(max(rows + tokens - end, 0), tokens)
        usage = choice["usage"] | {"output": choice["usage"]["output"] - tokens_to_come}
        piece = {"index": choice["index"], "text": "", "finish_reason": None, "usage": usage}
    piece["text"] = part("text", rows + tokens)
    piece |= {key: part(key, rows) for key in ("token_ids", "logprobs") if key in choice}
    if start < rows:
        piece["prompt_logprobs"] = part("prompt_logprobs", 0)
    return piece
