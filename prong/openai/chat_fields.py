"""The body of `/v1/chat/completions`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from prong.engine.errors import RequestError
from prong.engine.request import MAX_TOP_LOGPROBS
from prong.jobs import limits
from prong.jobs.field_types import NOT_BOOL, Count, JsonObject, Many, checked_json
from prong.openai.fields import CallFields, only


def _for_templates(message: Any) -> Any:
    """`message`, with what only OpenAI's API knows moved to where templates look."""
    role = message.get("role") if isinstance(message, dict) else None
    if role in ("tool", "function"):
        content = message.get("content")
        return message | {"role": "tool", "content": "" if content is None else content}
    if role != "assistant":
        return message
    if (function := message.get("function_call")) and not message.get("tool_calls"):
        message = message | {"function_call": None, "tool_calls": [{"function": function}]}
    # Clients send back whole replies, and one may have had no content.
    return message | {"content": message.get("content") or message.get("refusal") or ""}


# The chat format checks each tool, and tool_choice.
_Tools = Annotated[
    Many[dict[str, Any]], Field(max_length=limits.MAX_TOOLS), BeforeValidator(checked_json)
]
_USE_TOOLS = only(advice="send tools and tool_choice instead")
_USE_COMPLETIONS = "send the exact prompt to /v1/completions instead"
_TEXT_ONLY = "replies are text"


class ChatFields(CallFields):
    """A chat completion's own fields, and those that Prong refuses with advice."""

    messages: Annotated[list[Any], Field(max_length=limits.MAX_JSON_VALUES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), NOT_BOOL] = 0
    tools: _Tools | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    documents: list[Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    functions: Annotated[Any, _USE_TOOLS] = None
    function_call: Annotated[Any, _USE_TOOLS] = None
    modalities: Annotated[Any, only(["text"], advice=_TEXT_ONLY)] = None
    audio: Annotated[Any, only(advice=_TEXT_ONLY)] = None
    verbosity: Annotated[Any, only("medium", advice="ask for a length in a message")] = None
    web_search_options: Annotated[Any, only(advice="offer a search tool of your own")] = None
    moderation: Annotated[Any, only(advice="leave it out")] = None
    echo: Annotated[bool, only(False, advice=_USE_COMPLETIONS)] = False

    def job_fields(self) -> dict[str, Any]:
        """These fields under their native names."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        fields: dict[str, Any] = {
            "messages": [*map(_for_templates, self.messages)],
            "chat_template_kwargs": self._template_variables(),
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        return fields

    def _template_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables["enable_thinking"] = self.reasoning_effort != "none"
        variables |= self.chat_template_kwargs or {}
        if self.tools:
            variables["tools"] = self.tools
        if self.documents:
            variables["documents"] = self.documents
        return variables
