"""A chat's messages, in the form that chat templates read."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from prong.engine.text.chat_repairs import Message, calls_of
from prong.jobs import limits
from prong.jobs.field_types import Many, checked_json


def _text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "refusal"):
        raise ValueError('only text is supported: each part of content needs "type": "text"')
    if not isinstance(part.get(kind), str):
        raise ValueError(f'a {kind} part needs a string under "{kind}"')
    return part[kind]


def _with_text_content(message: Message) -> Message:
    """Keys beside role and content, such as tool_calls, are the template's to read."""
    if not isinstance(message.get("role"), str):
        raise ValueError('needs a role, such as "user"')
    content = message.get("content")
    if isinstance(content, list):
        return message | {"content": "\n".join(map(_text_of, content))}
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    raise ValueError("needs content: a string, or a list of text parts")


def _with_few_arguments(messages: list[Message]) -> list[Message]:
    """Earlier calls' arguments are JSON inside strings, where no other limit sees their values."""
    texts = (call["function"].get("arguments") for each in messages for call in calls_of(each))
    marks = sum(text.count(mark) for text in texts if isinstance(text, str) for mark in ",[{")
    if marks > limits.MAX_BODY_CONTAINERS:
        raise ValueError(
            f"the calls' arguments should hold at most {limits.MAX_BODY_CONTAINERS:,} values"
        )
    return messages


Messages = Annotated[
    Many[Annotated[Message, AfterValidator(_with_text_content)]],
    Field(min_length=1),
    AfterValidator(_with_few_arguments),
    BeforeValidator(checked_json),
]
