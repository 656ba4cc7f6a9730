"""Holds a prompt to the context: truncates it as the job asks, or else refuses it."""

from collections.abc import Iterable

from ..errors import ContextTooLongError
from ..request import SamplingParams


def fitted_ids(
    runs: Iterable[list[int]], params: SamplingParams, context: int, field: str
) -> list[int]:
    """The ids in `runs`, as a new list. It reads and holds no more of them than could be used."""
    keep = context if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
    ids: list[int] = []
    for run in runs:
        if len(ids) > context:
            raise ContextTooLongError(field, f"over {context} tokens", context)
        ids += run
        if keep and params.truncation_side == "left":
            del ids[:-keep]
        elif keep and len(ids) >= keep:
            del ids[keep:]
            break
    if len(ids) > context:
        raise ContextTooLongError(field, f"{len(ids)} tokens", context)
    return ids
