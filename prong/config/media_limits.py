"""LIMIT_MM_PER_PROMPT, in each form that vLLM takes."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from prong.jobs.field_types import Count

_FORMS = 'should be like {"image": 4} or image=4'


def _counts(value: Any) -> Any:
    if isinstance(value, str):
        try:
            pairs = (pair.split("=") for pair in value.replace(" ", "").split(","))
            value = json.loads(value) if value.startswith("{") else dict(pairs)
        except (ValueError, RecursionError):
            raise ValueError(_FORMS) from None
    if not isinstance(value, dict):
        raise ValueError(_FORMS)
    # Beside a count, vLLM takes the sizes of the media with which it measures its memory.
    counts = {kind: n.get("count") if isinstance(n, dict) else n for kind, n in value.items()}
    return {kind: count for kind, count in counts.items() if count is not None}


MediaLimits = Annotated[dict[Literal["image", "video", "audio"], Count], BeforeValidator(_counts)]
