"""Another API's conversation, rebuilt as a chat's messages."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prong.engine.errors import FieldError, RequestError
from prong.engine.text.chat_repairs import Message
from prong.jobs.messages import SentImage
from prong.jobs.unknown_fields import ignore_unknown

Item = dict[str, Any]

_SHOWN_TYPE_CHARS = 48
_SCHEMA_KEYS = ("parameters", "input_schema")
_SEND_THE_IMAGE = "no file is stored, so send the image's URL or its base64"


def _text_part(part: Item, place: str) -> Item:
    return {"type": "text", "text": text_at(part, "text", place)}


def _image_part(image: SentImage) -> Item:
    return {"type": "image_url", "image_url": image}


def _input_image(part: Item, place: str) -> Item:
    if part.get("file_id") is not None:
        raise FieldError(f"{place}.file_id", f"is not supported; {_SEND_THE_IMAGE}")
    url = part.get("image_url")
    return _image_part(SentImage.at_url(url.get("url") if isinstance(url, dict) else url, place))


def _image_block(block: Item, place: str) -> Item:
    source, at = block.get("source"), f"{place}.source"
    if not isinstance(source, dict):
        raise RequestError(at, "should be an object")
    match text_at(source, "type", at):
        case "base64":
            return _image_part(SentImage(place, text_at(source, "data", at), base64_at=0))
        case "url":
            return _image_part(SentImage.at_url(source.get("url"), place))
        case kind:
            raise unsupported(at, kind, _SEND_THE_IMAGE)


# Each API's parts of content, as a chat's. prong/jobs/messages.py reads those for every interface.
_PARTS: dict[str, Callable[[Item, str], Item]] = {
    **dict.fromkeys(("text", "input_text", "output_text"), _text_part),
    "refusal": lambda part, place: {"type": "text", "text": text_at(part, "refusal", place)},
    "input_image": _input_image,
    "image": _image_block,
}


class Conversation:
    """A chat's messages. All that the assistant does between two others' messages is one."""

    def __init__(self) -> None:
        self.messages: list[Message] = []

    def say(self, role: str, content: list[Item]) -> None:
        if role == "assistant":
            self._assistant()["content"] += content
        else:
            self.messages.append({"role": role, "content": content})

    def think(self, text: str) -> None:
        if text:
            message = self._assistant()
            message["reasoning"] = "\n".join(filter(None, (message.get("reasoning"), text)))

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self._assistant().setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def answer(self, call_id: str, content: list[Item]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _assistant(self) -> Message:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]


def chat_content(content: Any, place: str) -> list[Item]:
    """A string or a list of parts, as a chat's parts. `place` is its path, for errors."""
    return [chat_part(part, at) for part, at in parts_in(content, place)]


def chat_part(part: Item, place: str) -> Item:
    kind = text_at(part, "type", place)
    if kind not in _PARTS:
        raise unsupported(place, kind, "send only text and images")
    return _PARTS[kind](part, place)


def parts_in(content: Any, place: str) -> Iterator[tuple[Item, str]]:
    """Each part, with its path. A string is one text part."""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(place, "should be a string or a list")
    return objects_in(content, place)


def objects_in(items: list[Any], place: str) -> Iterator[tuple[Item, str]]:
    """Each entry, with its path."""
    for at, item in enumerate(items):
        if not isinstance(item, dict):
            raise RequestError(f"{place}[{at}]", "should be an object")
        yield item, f"{place}[{at}]"


def text_at(item: Mapping[str, Any], key: str, place: str) -> str:
    if not isinstance(text := item.get(key), str):
        raise RequestError(f"{place}.{key}", "should be a string")
    return text


def role_of(message: Item, place: str, *roles: str) -> str:
    if message.get("role") not in roles:
        raise RequestError(f"{place}.role", f"should be one of {', '.join(roles)}")
    return message["role"]


def function_tool(tool: Item, schema_key: str, place: str, *unread: str) -> Item:
    """A tool that is described at its top level, in a chat's form. It may have `unread` keys."""
    for key in _SCHEMA_KEYS:
        if key in tool and schema_key not in tool:
            raise FieldError(f"{place}.{key}", f"is called {schema_key} on this route")
    tool = known_members(tool, place, "type", "name", "description", "strict", schema_key, *unread)
    function = {
        "name": text_at(tool, "name", place),
        "description": tool.get("description"),
        "parameters": tool.get(schema_key),
        "strict": tool.get("strict") or None,
    }
    return {"type": "function", "function": given(function)}


def known_members(members: Item | None, place: str, *known: str) -> Item:
    """An object's members, screened as a body's fields are. Raises RequestError."""
    try:
        return ignore_unknown(members or {}, frozenset(known))
    except FieldError as error:
        raise FieldError(f"{place}.{error.field}", error.problem) from None


def given(members: Item) -> Item:
    return {key: value for key, value in members.items() if value is not None}


def unsupported(place: str, kind: object, advice: str) -> RequestError:
    shown = ascii(str(kind)[:_SHOWN_TYPE_CHARS])[1:-1]
    return RequestError(place, f"the type {shown} is not supported; {advice}")
