"""OpenAI's messages, reshaped into what chat templates read."""

import json
import re
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from prong.chat_formats import syntax as marks
from prong.chat_formats.events import SHORT_ID_CHARS
from prong.chat_formats.lark import schema_text
from prong.chat_formats.syntax import CallSyntax, ReasoningSyntax
from prong.chat_formats.tools import Tools
from prong.engine.errors import RequestError
from prong.engine.text.chat_repairs import Message, arguments_object, images_from_user

_SHORT_ID = re.compile(f"[a-zA-Z0-9]{{{SHORT_ID_CHARS}}}")


def template_messages(
    messages: list[Message],
    tools: Tools | None,
    template: str,
    syntax: CallSyntax,
    reasoning: ReasoningSyntax | None,
) -> list[Message]:
    names: dict[str, str] = {}
    shaped = []
    answers = [at for at, each in enumerate(messages) if _is_answer(each)]
    for at, original in enumerate(messages):
        # Templates ask whether a key is there, not whether it holds anything.
        message = {key: value for key, value in original.items() if value not in (None, [])}
        message.setdefault("content", "")
        if message.get("role") == "developer" and "developer" not in template:
            message["role"] = "system"
        if "tool_calls" in message:
            message["tool_calls"] = list(_calls(message["tool_calls"], syntax))
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if "tool_call_id" in message:
            call_id = message["tool_call_id"] = _id(message["tool_call_id"], syntax)
            if call_id in names:
                message.setdefault("name", names[call_id])
        _place_reasoning(message, reasoning)
        if reasoning is marks.ANALYSIS and (not answers or at > answers[-1]):
            _place_analysis(message)
        shaped.append(message)
    if syntax in (marks.HERMES, marks.PHI) and "tool_calls" not in template:
        _write_calls_as_content(shaped, syntax)
    if syntax is marks.PHI and tools and "tool_calls" not in template:
        _put_tools_in_system_message(shaped, tools)
    if syntax is marks.GEMMA and "tool_responses" in template and "tool_call_id" not in template:
        return _with_results_inside(images_from_user(shaped))
    return list(_one_call_each(shaped)) if syntax in (marks.LLAMA, marks.HARMONY) else shaped


def _is_answer(message: Message) -> bool:
    return message.get("role") == "assistant" and not message.get("tool_calls")


def _calls(calls: Any, syntax: CallSyntax) -> Iterator[dict[str, Any]]:
    malformed: list[Any] = [None]
    for call in calls if isinstance(calls, list) else malformed:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RequestError("messages", "tool_calls should list calls, each with function.name")
        arguments = _arguments(function.get("arguments"), syntax)
        yield {
            "id": _id(call.get("id"), syntax),
            "type": "function",
            "function": {"name": function["name"], "arguments": arguments},
        }


def _arguments(given: Any, syntax: CallSyntax) -> Any:
    """Broken arguments stay text where calls are JSON, so that the model can see its fault."""
    if (arguments := arguments_object(given)) is not None:
        return arguments
    return given if isinstance(given, str) and syntax.body not in ("xml", "gemma") else {}


def _id(call_id: Any, syntax: CallSyntax) -> str:
    text = str(call_id or "")
    if syntax.short_ids and not _SHORT_ID.fullmatch(text):
        return sha256(text.encode(errors="replace")).hexdigest()[:SHORT_ID_CHARS]
    return text


def _place_reasoning(message: Message, syntax: ReasoningSyntax | None) -> None:
    thought = message.get("reasoning") or message.get("reasoning_content")
    if not isinstance(thought, str) or not isinstance(message["content"], str):
        return
    message["reasoning"] = message["reasoning_content"] = thought
    if syntax is marks.MISTRAL_THINK:
        # Only some of the family's templates read these keys, and would print it twice.
        del message["reasoning"], message["reasoning_content"]
        message["content"] = f"{syntax.opener}{thought}{syntax.closer}{message['content']}"
    elif syntax is marks.ANALYSIS:
        message["thinking"] = thought


def _place_analysis(message: Message) -> None:
    """gpt-oss's template shows one text beside a call, and only until the next answer."""
    texts = [message.get("thinking"), message["content"]]
    if "tool_calls" in message and any(texts):
        message["thinking"], message["content"] = "\n\n".join(map(str, filter(None, texts))), ""


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Parallel calls become a series, each followed by its result."""
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while at < len(messages) and messages[at].get("role") == "tool":
            results.setdefault(messages[at].get("tool_call_id", ""), []).append(messages[at])
            at += 1
        for call in message["tool_calls"]:
            yield message | {"tool_calls": [call]}
            yield from results.pop(call["id"], ())
            message = {"role": "assistant", "content": ""}
        for unmatched in results.values():
            yield from unmatched


def _write_calls_as_content(messages: list[Message], syntax: CallSyntax) -> None:
    """For a template that prints nothing else of a message."""
    for message in messages:
        functions = [call["function"] for call in message.pop("tool_calls", ())]
        if not functions:
            continue
        bodies = [functions] if syntax.body == "array" else functions
        calls = "\n".join(syntax.opener + _compact(body) + syntax.closer for body in bodies)
        message["content"] = f"{message['content']}{calls}"


def _compact(value: Any) -> str:
    # orjson refuses an integer past 64 bits, which a model is free to write.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _put_tools_in_system_message(messages: list[Message], tools: Tools) -> None:
    if not messages or messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": ""})
    messages[0]["tools"] = schema_text([tool["function"] for tool in tools])


def _with_results_inside(messages: list[Message]) -> list[Message]:
    """Gemma 4's first template has no tool role: results belong to the message that called."""
    merged: list[Message] = []
    for message in messages:
        if message.get("role") == "tool" and merged and "tool_calls" in merged[-1]:
            result = {"name": message.get("name", "unknown"), "response": message["content"]}
            merged[-1]["tool_responses"] = merged[-1].get("tool_responses") or []
            merged[-1]["tool_responses"].append(result)
        else:
            merged.append(message)
    return merged
