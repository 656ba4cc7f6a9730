"""The body of `/v1/messages` and of its `count_tokens`."""

from typing import Annotated, Any

from pydantic import Field

from prong.engine.errors import RequestError
from prong.jobs import limits
from prong.jobs.field_types import JsonObject
from prong.openai.conversation import (
    Conversation,
    Item,
    chat_content,
    chat_part,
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
from prong.openai.respelled_chat import RespelledChat

# What errors call the chat's fields here.
MESSAGE_NAMES = {
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format",
}

_OWN_TOOLS = "offer tools with an input_schema, and run them yourself"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code begins its system prompt so, with a hash that would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header"


class MessageFields(RespelledChat):
    """A message's own fields, and those that Prong refuses with advice."""

    messages: Annotated[list[Any], Field(min_length=1, max_length=limits.MAX_JSON_VALUES)]
    system: Any = None
    stop_sequences: Any = None
    tools: Annotated[list[Any], Field(max_length=limits.MAX_TOOLS)] = []  # noqa: RUF012
    tool_choice: JsonObject | None = None
    thinking: JsonObject | None = None
    output_config: JsonObject | None = None
    # The beta's name for `output_config.format`.
    output_format: Any = None
    chat_template_kwargs: JsonObject | None = None
    # None of these asks for anything of the reply.
    cache_control: Any = None
    context_management: Any = None
    inference_geo: Any = None
    speed: Any = None

    container: Annotated[Any, only(advice=_OWN_TOOLS)] = None
    mcp_servers: Annotated[Any, only([], advice=_OWN_TOOLS)] = None

    def chat_body(self) -> dict[str, Any]:
        messages = self._messages()
        choice, thinking = self.tool_choice or {"type": "auto"}, self.thinking or {}
        config = known_members(self.output_config, "output_config", "effort", "format")
        body = {
            "messages": messages,
            "stop": self.stop_sequences,
            "tools": [_tool(*each) for each in objects_in(self.tools, "tools")] or None,
            "tool_choice": _tool_choice(choice),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "reasoning_effort": config.get("effort"),
            "response_format": _response_format(config.get("format") or self.output_format),
        }
        if thinking:
            switch = {"enable_thinking": text_at(thinking, "type", "thinking") != "disabled"}
            body["chat_template_kwargs"] = switch | (self.chat_template_kwargs or {})
        if thinking.get("display") == "omitted":
            body["include_reasoning"] = False
        if messages and _is_prefill(messages[-1]):
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return body

    def _messages(self) -> list[Item]:
        conversation = Conversation()
        system = chat_content(self.system or [], "system")
        if system := [part for part in system if not _is_billing_line(part)]:
            conversation.say("system", system)
        for message, place in objects_in(self.messages, "messages"):
            _add_message(conversation, message, place)
        return conversation.messages


def _is_billing_line(part: Item) -> bool:
    return part.get("text", "").startswith(_BILLING_LINE) and "\n" not in part["text"].strip()


def _is_prefill(message: Item) -> bool:
    """Whether a last message is the start of the reply."""
    is_answer = message["role"] == "assistant" and "tool_calls" not in message
    return is_answer and any(part.get("text") for part in message["content"])


def _add_message(conversation: Conversation, message: Item, place: str) -> None:
    role = role_of(message, place, "user", "assistant", "system")
    content: list[Item] = []
    for block, at in parts_in(message.get("content"), f"{place}.content"):
        match role, block.get("type"):
            case "assistant", "thinking":
                conversation.think(text_at(block, "thinking", at))
            case "assistant", "redacted_thinking":
                pass
            case "assistant", "tool_use":
                call_id, name = text_at(block, "id", at), text_at(block, "name", at)
                conversation.call(call_id, name, block.get("input"))
            case "user", "tool_result":
                result = chat_content(block.get("content") or "", f"{at}.content")
                conversation.answer(text_at(block, "tool_use_id", at), result)
            case _, "thinking" | "redacted_thinking" | "tool_use" | "tool_result" as kind:
                raise RequestError(at, f"a {kind} block cannot be in a message of the {role}")
            case _:
                content.append(chat_part(block, at))
    if content:
        conversation.say(role, content)


def _tool(tool: Item, place: str) -> Item:
    if tool.get("type") not in (None, "custom"):
        raise unsupported(place, tool["type"], _OWN_TOOLS)
    return function_tool(tool, "input_schema", place, "cache_control")


def _tool_choice(choice: Item) -> Any:
    kind = text_at(choice, "type", "tool_choice")
    if kind == "tool":
        return function_tool(choice, "input_schema", "tool_choice", "disable_parallel_tool_use")
    if kind not in _CHOICES:
        raise unsupported("tool_choice", kind, "use auto, any, tool or none")
    return _CHOICES[kind]


def _response_format(wanted: Any) -> Any:
    if not isinstance(wanted, dict):
        return wanted
    return {"type": wanted.get("type"), "json_schema": given({"schema": wanted.get("schema")})}
