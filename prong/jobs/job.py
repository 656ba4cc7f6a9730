"""The native job. Every way into Prong builds one with `parse_job` or its lenient twin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field, PlainValidator, TypeAdapter

from prong.engine.errors import RequestError
from prong.engine.request import SamplingParams
from prong.engine.scheduling.sequence_group import Prompt
from prong.jobs.field_types import NOT_BOOL, Count, JsonObject, Text, TokenIds
from prong.jobs.messages import Message, Messages
from prong.jobs.sampling_fields import SamplingFields
from prong.jobs.unknown_fields import ignore_unknown, refuse_unknown


@dataclass(frozen=True)
class Chat:
    """A prompt given as messages, which the chat template has yet to render."""

    messages: list[Message]
    template_kwargs: dict[str, Any]


# A `Prompt` is a chat with images, once they are encoded.
Source = str | list[int] | Chat | Prompt


@dataclass(frozen=True)
class Job:
    """What a caller asks for. Only an OpenAI completion can have several prompts."""

    prompts: Sequence[Source]
    params: SamplingParams
    stream: bool
    return_token_ids: bool
    # None is true for a text, and false for a chat.
    add_special_tokens: bool | None = None

    def with_adapter(self, adapter_of: Callable[[str], str | None]) -> "Job":
        """Turns the `model` that the caller gave into an adapter's name, or None."""
        if self.params.adapter is None:
            return self
        return replace(self, params=replace(self.params, adapter=adapter_of(self.params.adapter)))


_TEXT = TypeAdapter[str](Text)
_TOKEN_IDS = TypeAdapter[list[int]](TokenIds)


def _text_or_ids(prompt: Any) -> str | list[int]:
    if isinstance(prompt, str):
        return _TEXT.validate_python(prompt)
    # ["12", "13"] is more likely two texts than two ids.
    if not isinstance(prompt, list | tuple) or (prompt and isinstance(prompt[0], str | list)):
        raise ValueError("should be one text or one list of token ids")
    return _TOKEN_IDS.validate_python(prompt)


PromptField = Annotated[str | list[int], PlainValidator(_text_or_ids)]


class _JobFields(SamplingFields):
    prompt: PromptField | None = None
    messages: Messages | None = None
    apply_chat_template: bool = False
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    # Merged into the fields beside it before validation.
    sampling_params: None = None
    stream: bool = False
    # worker-vllm's hints. Chunks size themselves.
    max_batch_size: Count | None = None
    min_batch_size: Count | None = None
    batch_size_growth_factor: Annotated[float, Field(ge=0), NOT_BOOL] | None = None

    def job(self) -> Job:
        prompt = self._source()
        params = self.params(chat=isinstance(prompt, Chat))
        return Job([prompt], params, self.stream, self.return_token_ids, self.add_special_tokens)

    def _source(self) -> Source:
        template_kwargs = (self.chat_template_kwargs or {}) | self._ending()
        if self.messages is not None:
            if self.prompt is not None:
                raise RequestError("prompt", "give either prompt or messages, not both")
            return Chat(self.messages, template_kwargs)
        if self.prompt is None:
            raise RequestError("prompt", "is required, or messages in its place")
        if self.apply_chat_template:
            if not isinstance(self.prompt, str):
                raise RequestError("apply_chat_template", "needs a text prompt, not token ids")
            return Chat([{"role": "user", "content": self.prompt}], template_kwargs)
        if template_kwargs:
            field = min(self._ending(), default="chat_template_kwargs")
            raise RequestError(field, "needs messages or apply_chat_template")
        return self.prompt

    def _ending(self) -> dict[str, bool]:
        """The template's variables for a chat that does not end by opening a new reply."""
        if not self.continue_final_message:
            return {"add_generation_prompt": False} if self.add_generation_prompt is False else {}
        if self.add_generation_prompt:
            raise RequestError("continue_final_message", "needs add_generation_prompt to be false")
        return {"continue_final_message": True}


def parse_job(job_input: Any) -> Job:
    """The job in an input, checked as far as it can be with no model. Raises RequestError."""
    beside, nested = job_parts(job_input)
    sampling = SamplingFields.field_names()
    if misplaced := nested.keys() & _JobFields.field_names() - sampling:
        raise RequestError(min(misplaced), "belongs beside sampling_params, not inside it")
    nested = refuse_unknown(nested, sampling)
    for name, value in nested.items():
        if beside.get(name) is not None and _read(name, beside[name]) != _read(name, value):
            raise RequestError(name, "has one value in sampling_params and another beside it")
    return _JobFields.parse(beside | nested, refuse_unknown).job()


def parse_lenient_job(job_input: Any) -> Job:
    """As `parse_job`, by worker-vllm's rules, which the APIs share.

    Unknown fields are ignored, `messages` overrules `prompt`, and `sampling_params` overrules the
    fields beside it.
    """
    beside, nested = job_parts(job_input)
    if beside.get("messages") is not None:
        beside["prompt"] = None
    return _JobFields.parse(beside | ignore_unknown(nested, SamplingFields.field_names())).job()


def job_parts(job_input: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields beside `sampling_params`, and those in it. Raises RequestError."""
    if not isinstance(job_input, dict):
        raise RequestError("input", 'should be an object, as in {"input": {"prompt": "Hello"}}')
    beside = dict(job_input)
    nested = beside.pop("sampling_params", None)
    if not isinstance(nested, dict | None):
        raise RequestError("sampling_params", "should be an object")
    return beside, nested or {}


def _read(name: str, value: Any) -> Any:
    return getattr(_JobFields.parse({name: value}, refuse_unknown), name)
