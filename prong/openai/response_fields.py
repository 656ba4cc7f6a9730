"""The body of `/v1/responses`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from prong.engine.errors import RequestError
from prong.jobs import limits
from prong.jobs.field_types import Count, JsonObject, Text, checked_json
from prong.openai.conversation import (
    Conversation,
    Item,
    chat_content,
    function_tool,
    given,
    known_members,
    objects_in,
    parts_in,
    role_of,
    text_at,
    unsupported,
)
from prong.openai.fields import only
from prong.openai.respelled_chat import USE_CHAT, RespelledChat

SEND_IT_ALL = "nothing is stored, so send the whole conversation as input"
# What errors call the chat's fields here.
RESPONSE_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}

_OWN_FUNCTIONS = "offer functions, and run them yourself"
_LOGPROBS = "message.output_text.logprobs"


def _as_items(items: Any) -> Any:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


# The reply repeats these, so they must be plain JSON.
_Repeated = BeforeValidator(checked_json)


class ResponseFields(RespelledChat):
    """A response's own fields, and those that Prong refuses with advice."""

    input: Annotated[
        list[Any], Field(max_length=limits.MAX_JSON_VALUES), BeforeValidator(_as_items)
    ] = []  # noqa: RUF012
    instructions: Text | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[Any], Field(max_length=limits.MAX_TOOLS), _Repeated] = []  # noqa: RUF012
    tool_choice: Annotated[Any, _Repeated] = "auto"
    parallel_tool_calls: bool = True
    reasoning: JsonObject | None = None
    text: JsonObject | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: JsonObject | None = None
    include: list[Any] | None = None
    # These bear only on OpenAI's own tools and stored conversations.
    max_tool_calls: Any = None
    context_management: Any = None

    previous_response_id: Annotated[Any, only(advice=SEND_IT_ALL)] = None
    conversation: Annotated[Any, only(advice=SEND_IT_ALL)] = None
    prompt: Annotated[Any, only(advice="no template is stored, so send instructions")] = None
    background: Annotated[bool, only(False, advice="send a job to RunPod's /run instead")] = False
    moderation: Annotated[Any, only(advice="leave it out")] = None
    top_logprobs: Annotated[Any, only(0, advice=USE_CHAT)] = None

    def chat_body(self) -> dict[str, Any]:
        if _LOGPROBS in (self.include or ()):
            raise RequestError("include", f"{_LOGPROBS} is not supported; {USE_CHAT}")
        reasoning = known_members(self.reasoning, "reasoning", "effort", "summary")
        text = known_members(self.text, "text", "format")
        return {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [_tool(*each) for each in objects_in(self.tools, "tools")] or None,
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": reasoning.get("effort"),
            "response_format": _response_format(text.get("format")),
        }

    def _messages(self) -> list[Item]:
        if not (self.input or self.instructions):
            raise RequestError("input", "is required")
        conversation = Conversation()
        if self.instructions:
            conversation.say("system", chat_content(self.instructions, "instructions"))
        for item, place in objects_in(self.input, "input"):
            _add_item(conversation, item, place)
        return conversation.messages


def _add_item(conversation: Conversation, item: Item, place: str) -> None:
    # Two kinds may leave their type out.
    is_reference = "id" in item and "role" not in item
    match item.get("type") or ("item_reference" if is_reference else "message"):
        case "message":
            role = role_of(item, place, "user", "assistant", "system", "developer")
            conversation.say(role, chat_content(item.get("content"), f"{place}.content"))
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            for part, at in parts_in(item.get(key) or [], f"{place}.{key}"):
                conversation.think(text_at(part, "text", at))
        case "function_call":
            conversation.call(*(text_at(item, k, place) for k in ("call_id", "name", "arguments")))
        case "function_call_output":
            content = chat_content(item.get("output"), f"{place}.output")
            conversation.answer(text_at(item, "call_id", place), content)
        case "item_reference":
            raise unsupported(place, "item_reference", SEND_IT_ALL)
        case kind:
            raise unsupported(place, kind, "send messages, reasoning, function calls and outputs")


def _tool(tool: Item, place: str) -> Item:
    if text_at(tool, "type", place) != "function":
        raise unsupported(place, tool["type"], _OWN_FUNCTIONS)
    return function_tool(tool, "parameters", place)


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _tool(choice, "tool_choice")
    if isinstance(tools := choice.get("tools"), list):
        tools = [_tool(*each) for each in objects_in(tools, "tool_choice.tools")]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _response_format(wanted: Any) -> Any:
    if not isinstance(wanted, dict) or wanted.get("type") != "json_schema":
        return wanted
    return {"type": "json_schema", "json_schema": given({"schema": wanted.get("schema")})}
