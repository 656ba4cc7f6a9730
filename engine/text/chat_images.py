"""Images in a chat's messages, on their way to a template.

Each is a numbered sign in its message's text, so whatever moves a text moves its images too. A
sign is made of lone surrogates, which no caller's text may hold.
"""

import re
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

Message = dict[str, Any]

_EDGE = "\ud800"
_SIGN = re.compile(f"{_EDGE}([0-9]+){_EDGE}")
# Digits pass through every filter and escape that a template may apply.
_LABEL = "738{:07}837"
_LABELS = re.compile(r"738\d{7}837")


def image_sign(number: int) -> str:
    return f"{_EDGE}{number}{_EDGE}"


def has_images(message: Message) -> bool:
    return isinstance(content := message.get("content"), str) and _EDGE in content


def image_numbers(messages: list[Message]) -> list[int]:
    return [int(n) for each in messages if has_images(each) for n in _SIGN.findall(each["content"])]


def words_and_signs(text: str) -> tuple[str, str]:
    """A text without its images, and their signs alone."""
    if _EDGE not in text:
        return text, ""
    pieces = _SIGN.split(text)
    return "\n".join(filter(None, pieces[::2])), "".join(image_sign(int(n)) for n in pieces[1::2])


class ImageStyle(NamedTuple):
    """What stands for an image in a prompt, and whether the template writes that for a part."""

    placeholder: str
    takes_parts: bool

    def written(self, messages: list[Message]) -> list[Message]:
        """`messages` with no signs, as the template reads images."""
        if self.takes_parts:
            return _with_contents(messages, _parts)
        return _with_contents(messages, lambda text: _SIGN.sub(lambda _: self.placeholder, text))

    def shows_all(self, prompt: str, images: int) -> bool:
        """Whether the prompt of a `labelled` chat has each of its images once, and in order."""
        in_order = _LABELS.findall(prompt) == [*map(_LABEL.format, range(images))]
        return in_order and prompt.count(self.placeholder) == images


def labelled(messages: list[Message]) -> list[Message]:
    """With a text after each image that tells its place, since placeholders are all alike."""
    labels = map(_LABEL.format, count())
    return _with_contents(messages, lambda text: _SIGN.sub(lambda at: at[0] + next(labels), text))


def placeholder_of(render: Callable[[list[Message]], str | None]) -> str | None:
    """What a template writes for an image part: that by which one more makes a prompt longer."""
    texts = (image_sign(0) * images + _LABEL.format(0) for images in (1, 2))
    one, two = (render([{"role": "user", "content": _parts(text)}]) for text in texts)
    # A template for text alone may print the list itself.
    if not one or not two or "'type': 'image'" in one:
        return None
    start = next((at for at, (a, b) in enumerate(zip(one, two, strict=False)) if a != b), len(one))
    return two[start : start + len(two) - len(one)].strip() or None


def _with_contents(messages: list[Message], change: Callable[[str], Any]) -> list[Message]:
    return [m | {"content": change(m["content"])} if has_images(m) else m for m in messages]


def _parts(text: str) -> list[dict[str, str]]:
    return [
        {"type": "image"} if at % 2 else {"type": "text", "text": piece}
        for at, piece in enumerate(_SIGN.split(text))
        if piece
    ]
