"""What the bodies of all OpenAI calls share."""

from typing import Any, Self

from pydantic import AfterValidator, ConfigDict

from prong.engine.errors import RequestError
from prong.jobs.field_types import Text
from prong.jobs.sampling_fields import SamplingFields
from prong.jobs.unknown_fields import ignore_unknown
from prong.jobs.validation import Fields


def only(*harmless: Any, advice: str) -> AfterValidator:
    """A validator for a feature that Prong lacks. `harmless` values do not ask for it."""

    def check(value: Any) -> Any:
        if value not in harmless:
            raise ValueError(f"is not supported; {advice}")
        return value

    return AfterValidator(check)


class StreamOptions(Fields):
    """OpenAI's `stream_options`, with vLLM's `continuous_usage_stats`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class CallFields(Fields):
    """The fields that are OpenAI's own. The rest of a body is the native job's sampling fields."""

    model_config = ConfigDict(defer_build=True)

    model: Text | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # None of these can change a result.
    user: Any = None
    metadata: Any = None
    store: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    prediction: Any = None
    priority: Any = None
    request_id: Any = None

    @classmethod
    def split(cls, body: Any) -> tuple[Self, dict[str, Any]]:
        """OpenAI's fields, and the native ones as they came, for `parse_lenient_job`."""
        if not isinstance(body, dict):
            raise RequestError("body", "should be a JSON object")
        own = cls.field_names()
        given = ignore_unknown(body, own | SamplingFields.field_names())
        fields = cls.parse({name: value for name, value in given.items() if name in own})
        native = {name: value for name, value in given.items() if name not in own}
        return fields, native | {"stream": fields.stream, "model": fields.model}
