"""`OUTPUT_FORMAT=openai`: a `prompt` or `messages` job as the OpenAI call that it stands for."""

from typing import Any

from prong.engine.errors import RequestError
from prong.jobs.api_call import ApiCall
from prong.jobs.job import job_parts


def shorthand_call(job_input: Any) -> ApiCall:
    """The call whose body is the job's fields and its `sampling_params`. Raises RequestError."""
    beside, nested = job_parts(job_input)
    # worker-vllm never read it there, so clients send any name.
    beside.pop("model", None)
    body = beside | {name: value for name, value in nested.items() if value is not None}
    body |= {name: beside.get(name) for name in ("messages", "prompt", "stream")}
    if body["messages"] is not None:
        return ApiCall("/v1/chat/completions", body | {"prompt": None})
    if body["prompt"] is None:
        raise RequestError("prompt", "is required, or messages in its place")
    return ApiCall("/v1/completions", body)
