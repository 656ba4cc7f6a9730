"""Fitting a chat and its tools to a template, so that all of them reach the prompt.

Templates leave things out without a word, and what they leave out depends on the whole chat. So
nothing is assumed of one: each chat is first rendered with numbers in place of its texts.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import Any

from ..errors import RequestError
from .chat_images import ImageStyle, image_numbers, labelled, words_and_signs
from .chat_repairs import REPAIRS, Message, Messages, Repair, text_of, with_arguments
from .tool_fitting import NO_PARAMETERS, fitted_tools

# Digits pass through every filter and escape that a template may apply.
_MARK = "739{:07}937"
_MARKS = re.compile(r"739\d{7}937")
_ROLES = ("system", "developer", "user", "assistant", "tool")
# Stands among the roles that are left out. No caller's text has a lone surrogate.
_AN_IMAGE = "\udc00"
_TOOL_NAME = "probe7391"
_TOOL = {
    "type": "function",
    "function": {"name": _TOOL_NAME, "description": "", "parameters": NO_PARAMETERS},
}
QUESTION = [{"role": "user", "content": "Hello"}]
# Agents send the same tools again and again. Larger lists than this are not kept.
_MAX_KEPT_CHARS = 2**18

Variables = dict[str, Any]


class ChatFitter:
    """Rewords chats and tools to suit one template. `render` returns None where that refuses.

    One that `is_operators` may mean to leave out messages that no repair gets shown.
    """

    def __init__(
        self, render: Callable[[Messages, Variables], str | None], is_operators: bool
    ) -> None:
        self._render, self._is_operators = render, is_operators
        self._kept_tools = lru_cache(maxsize=64)(self._fit_tools)

    def fit(
        self, messages: Messages, variables: Variables, style: ImageStyle | None
    ) -> tuple[Messages, Variables]:
        """What to give the template, once any images are written in their `style`."""
        render, tools = self._render, variables.get("tools")
        if tools and isinstance(tools, list) and self._shows_tools:
            text = json.dumps(tools)
            fit_tools = self._kept_tools if len(text) <= _MAX_KEPT_CHARS else self._fit_tools
            variables = variables | {"tools": fit_tools(text)}
            render = self._render_with_a_tool
        messages, lost_roles = _fitted_messages(
            messages, lambda chat: render(chat, variables), style
        )
        if _AN_IMAGE in lost_roles:
            raise _refusal("an image; send it in the user's last message")
        if not lost_roles <= set(_ROLES):
            raise _refusal(f"a message whose role it does not know; use {', '.join(_ROLES)}")
        if lost_roles and not self._is_operators:
            raise _refusal(f"a message with the role {min(lost_roles)}; set CUSTOM_CHAT_TEMPLATE")
        return messages, variables

    @cached_property
    def _shows_tools(self) -> bool:
        return self._render_with_a_tool(QUESTION, {}) is not None

    def _fit_tools(self, text: str) -> list[Any]:
        return fitted_tools(json.loads(text), lambda each: self._render(QUESTION, {"tools": each}))

    def _render_with_a_tool(self, messages: Messages, variables: Variables) -> str | None:
        """Some templates show tools only beside a user's message."""
        prompt = self._render(messages, variables | {"tools": [_TOOL]})
        return prompt if _TOOL_NAME in (prompt or "") else None


def _refusal(what: str) -> RequestError:
    return RequestError("messages", f"the model's chat template leaves out {what}")


def _fitted_messages(
    messages: Messages, render: Callable[[Messages], str | None], style: ImageStyle | None
) -> tuple[Messages, set[str]]:
    """`messages`, with the mildest repairs that show them all. If none do, the roles left out."""
    roles: dict[str, str] = {}
    marked = [_marked(message, roles) for message in messages]

    def left_out(chat: Messages) -> set[str] | None:
        prompt = render(style.written(labelled(chat)) if style else chat)
        if prompt is None:
            return None
        lost = {roles[mark] for mark in roles.keys() - _MARKS.findall(prompt)}
        if style and not style.shows_all(prompt, len(image_numbers(messages))):
            lost.add(_AN_IMAGE)
        return lost

    lost = lost_as_sent = left_out(marked)
    needed: list[Repair] = []
    chat = marked
    for repair in REPAIRS:
        if lost != set() and (repaired := repair(chat)) != chat:
            needed.append(repair)
            chat, lost = repaired, left_out(repaired)
    if lost != set():
        # If the template refuses them as sent, it is left to say why.
        return messages, lost_as_sent or set()
    # The last one helped. Those before it may only have been on the way.
    for at in reversed(range(len(needed) - 1)):
        fewer = needed[:at] + needed[at + 1 :]
        if left_out(_repaired(marked, fewer)) == set():
            needed = fewer
    return _repaired(messages, needed), set()


def _marked(message: Message, roles: dict[str, str]) -> Message:
    """With a new mark for its text and for each call's arguments; `roles` notes whose they are."""

    def mark() -> str:
        text = _MARK.format(len(roles))
        roles[text] = message["role"]
        return text

    def mark_arguments(arguments: Any) -> Any:
        marks = {"key": mark()}
        return marks if isinstance(arguments, dict) else json.dumps(marks)

    marked = with_arguments(message, mark_arguments)
    words, signs = words_and_signs(text_of(message))
    return marked | {"content": mark() + signs} if words else marked


def _repaired(messages: Messages, repairs: Iterable[Repair]) -> Messages:
    for repair in repairs:
        messages = repair(messages)
    return messages
