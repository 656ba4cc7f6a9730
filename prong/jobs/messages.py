"""A chat's messages, in the form that chat templates read."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from prong.engine.errors import FieldError, RequestError
from prong.engine.text.chat_images import image_sign
from prong.engine.text.chat_repairs import Message, calls_of
from prong.jobs import limits
from prong.jobs.field_types import Many, checked_json
from prong.jobs.unknown_fields import shown_name

_TEXT_KINDS = ("text", "refusal")
_DATA_URL = re.compile(r"\s{0,16}data:[^,]{0,256}?(;base64)?,", re.IGNORECASE)
_WEB_URL = re.compile(r"\s{0,16}https?://", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class SentImage:
    """An image that has yet to be read: an http URL, or a text with base64 from `base64_at` on."""

    # Where the caller put it.
    field: str
    source: str
    base64_at: int | None = None

    @classmethod
    def at_url(cls, url: Any, field: str) -> "SentImage":
        """Reads only the start of a data URL, whatever its size. Raises FieldError."""
        if not isinstance(url, str):
            raise FieldError(field, "needs the image's URL, as a string")
        if (data := _DATA_URL.match(url)) and data[1]:
            return cls(field, url, data.end())
        if not _WEB_URL.match(url):
            forms = "http://, https:// or, for a file's base64, data:image/jpeg;base64,"
            raise FieldError(field, f"the image's URL should begin with {forms}")
        if len(url) > (most := limits.MAX_URL_CHARS):
            raise FieldError(field, f"the image's URL should have at most {most:,} characters")
        return cls(field, url.strip())


def split_images(messages: list[Message]) -> tuple[list[Message], list[SentImage]]:
    """The messages with a sign in their text for each image, and the images by their numbers."""
    images: list[SentImage] = []

    def signed(parts: list[str | SentImage]) -> str:
        texts = []
        for before, part in zip([None, *parts], parts, strict=False):
            if isinstance(part, SentImage):
                texts.append(image_sign(len(images)))
                images.append(part)
            else:
                texts.append("\n" + part if isinstance(before, str) else part)
        return "".join(texts)

    return [
        each | {"content": signed(each["content"])} if type(each.get("content")) is list else each
        for each in messages
    ], images


def _with_images_read(messages: Any) -> Any:
    """With a `SentImage` for each image part. The limits on JSON hold for the rest."""
    if not isinstance(messages, list | tuple) or len(messages) > limits.MAX_JSON_VALUES:
        return checked_json(messages)
    read, rest = [*messages], [*messages]
    for at, message in enumerate(messages):
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list) and not all(map(_is_text, content)):
            place = f"messages[{at}].content"
            parts = [_read_part(part, f"{place}[{n}]") for n, part in enumerate(content)]
            read[at] = message | {"content": parts}
            rest[at] = message | {"content": [part if _is_text(part) else None for part in parts]}
    checked_json(rest)
    return read


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_KINDS


def _read_part(part: Any, field: str) -> Any:
    if _is_text(part):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise FieldError(field, 'should be an object whose type is "text" or "image_url"')
    if kind != "image_url":
        problem = f"the type {shown_name(kind)} is not supported; send text and image_url parts"
        raise RequestError(field, problem)
    image = part.get(kind)
    # Another API's image comes already read, so that errors name its place there.
    if isinstance(image, SentImage):
        return image
    return SentImage.at_url(image.get("url") if isinstance(image, dict) else image, field)


def _text_of(part: dict[str, Any]) -> str:
    kind = part["type"]
    if not isinstance(part.get(kind), str):
        raise ValueError(f'a {kind} part needs a string under "{kind}"')
    return part[kind]


def _with_plain_content(message: Message) -> Message:
    """Content becomes one text or, only where it has images, a list of texts and `SentImage`s.

    Keys beside role and content, such as tool_calls, are the template's to read.
    """
    if not isinstance(message.get("role"), str):
        raise ValueError('needs a role, such as "user"')
    content = message.get("content")
    if isinstance(content, list):
        parts = [part if isinstance(part, SentImage) else _text_of(part) for part in content]
        texts = [part for part in parts if isinstance(part, str)]
        return message | {"content": "\n".join(texts) if len(texts) == len(parts) else parts}
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    raise ValueError("needs content: a string, or a list of parts")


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
    Many[Annotated[Message, AfterValidator(_with_plain_content)]],
    Field(min_length=1),
    AfterValidator(_with_few_arguments),
    BeforeValidator(_with_images_read),
]
