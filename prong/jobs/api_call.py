"""An HTTP call as RunPod's queue hands it over, in place of a native job."""

from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from prong.engine.errors import RequestError
from prong.jobs.field_types import Text
from prong.jobs.validation import Fields

_MARKS = ("openai_route", "openai_input", "route")


@dataclass(frozen=True)
class ApiCall:
    """A call to an API's route, from the queue or from the HTTP server."""

    route: str
    body: Any
    # None where the queue does not say.
    method: str | None = None


class _ApiCallFields(Fields):
    model_config = ConfigDict(defer_build=True)

    openai_route: Text | None = None
    openai_input: Any = None
    route: Text | None = None
    method: Text | None = None
    body: Any = None


def parse_api_call(job_input: Any) -> ApiCall | None:
    """The API call in a job's input, or None for a native job. Raises RequestError."""
    if not isinstance(job_input, dict) or all(job_input.get(mark) is None for mark in _MARKS):
        return None
    if job_input.get("openai_route") is not None:
        # RunPod's gateway writes these jobs, and may add keys of its own at any time.
        job_input = {name: job_input.get(name) for name in ("openai_route", "openai_input")}
    fields = _ApiCallFields.parse(job_input)
    method = fields.method.upper() if fields.method else None
    if fields.route is None and fields.body is None:
        route = fields.openai_route or "/v1/chat/completions"
        return ApiCall(route, fields.openai_input, method)
    if fields.route is None or fields.openai_input:
        raise RequestError("route", "give either route and body, or openai_route and openai_input")
    return ApiCall(fields.route, fields.body, method)


def without_route(job_input: Any) -> Any:
    """A native job's input without an API call's fields, which it may carry as nulls."""
    if not isinstance(job_input, dict):
        return job_input
    routing = _ApiCallFields.field_names()
    return {
        name: value for name, value in job_input.items() if value is not None or name not in routing
    }
