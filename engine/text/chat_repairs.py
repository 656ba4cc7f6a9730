"""Ways to reword a chat for a template that would refuse it, or leave part of it out.

Each keeps every text and image. None looks at what a text says, so a chat with other words in the
same places needs the same repairs.
"""

import json
from collections.abc import Callable
from itertools import groupby
from typing import Any

from .chat_images import has_images, words_and_signs

Message = dict[str, Any]
Messages = list[Message]
Repair = Callable[[Messages], Messages]

_INSTRUCTING_ROLES = ("system", "developer")


def text_of(message: Message) -> str:
    content = message.get("content")
    return content if isinstance(content, str) else ""


def calls_of(message: Message) -> list[dict[str, Any]]:
    """A message's calls, if they have OpenAI's form. Any others are the template's to read."""
    calls = message.get("tool_calls")
    is_known = isinstance(calls, list) and all(
        isinstance(call, dict) and isinstance(call.get("function"), dict) for call in calls
    )
    return message["tool_calls"] if is_known else []


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    """`message`, with `change` applied to the arguments of each of its calls."""
    calls = [
        call | {"function": function | {"arguments": change(function.get("arguments"))}}
        for call in calls_of(message)
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message


def arguments_object(arguments: Any) -> dict[str, Any] | None:
    """A call's arguments as an object; None if they were cut off, or are some other value."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
            # An escape may spell half of a surrogate pair, which no tokenizer takes.
            _json_text(arguments).encode()
        except (ValueError, RecursionError):
            return None
    return {} if arguments is None else arguments if isinstance(arguments, dict) else None


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _says(role: str, *texts: str) -> Message:
    return {"role": role, "content": "\n\n".join(filter(None, texts))}


def _arguments_as_objects(messages: Messages) -> Messages:
    return [with_arguments(each, lambda given: arguments_object(given) or {}) for each in messages]


def images_from_user(messages: Messages) -> Messages:
    """The images of other roles follow in a user's message, once any calls have their results."""
    repaired, moved = [], ""
    for message in messages:
        if moved and message["role"] != "tool":
            repaired.append(_says("user", moved))
            moved = ""
        if message["role"] != "user" and has_images(message):
            words, signs = words_and_signs(message["content"])
            message, moved = message | {"content": words}, moved + signs
        repaired.append(message)
    return [*repaired, _says("user", moved)] if moved else repaired


def _one_system_message(messages: Messages) -> Messages:
    instructions = [each for each in messages if each["role"] in _INSTRUCTING_ROLES]
    if not instructions:
        return messages
    first = instructions[0] | _says("system", *map(text_of, instructions))
    return [first, *(each for each in messages if each["role"] not in _INSTRUCTING_ROLES)]


def _stray_results_from_user(messages: Messages) -> Messages:
    """For results that follow no call, as in a history that was trimmed."""
    repaired, follows_call = [], False
    for message in messages:
        if message["role"] != "tool":
            follows_call = bool(calls_of(message))
        elif not follows_call:
            message = _says("user", text_of(message))
        repaired.append(message)
    return repaired


def _no_empty_answers(messages: Messages) -> Messages:
    return [m for m in messages if m["role"] != "assistant" or text_of(m) or m.get("tool_calls")]


def _text_before_calls(messages: Messages) -> Messages:
    repaired = []
    for message in messages:
        if calls_of(message) and text_of(message):
            repaired.append(_says(message["role"], text_of(message)))
            message = message | {"content": ""}
        repaired.append(message)
    return repaired


def _alternating_turns(messages: Messages) -> Messages:
    """The user begins, and then each side speaks in turn. Calls and results are no turns."""
    repaired: Messages = []
    # The places in `repaired` of each turn's messages.
    turns: list[list[int]] = []

    def add(message: Message) -> None:
        if not turns or repaired[turns[-1][0]]["role"] != message["role"]:
            turns.append([])
        turns[-1].append(len(repaired))
        repaired.append(message)

    for message in messages:
        role = message["role"]
        if role == "assistant" and not turns:
            add(_says("user"))
        # The user's words must not move across a result, so the assistant's turn ends there.
        if role == "user" and len(turns) % 2 and turns[-1][-1] != len(repaired) - 1:
            add(_says("assistant", " "))  # Some templates refuse an empty one.
        if role in ("user", "assistant") and not calls_of(message):
            add(message)
        else:
            repaired.append(message)
    if not turns:
        add(_says("user"))
    for *earlier, last in turns:
        if earlier:
            texts = [text_of(repaired[at]) for at in (*earlier, last)]
            repaired[last] = repaired[last] | _says(repaired[last]["role"], *texts)
    joined = {at for turn in turns for at in turn[:-1]}
    return [message for at, message in enumerate(repaired) if at not in joined]


def _system_from_user(messages: Messages) -> Messages:
    if not messages or messages[0]["role"] != "system":
        return messages
    taken = 2 if len(messages) > 1 and messages[1]["role"] == "user" else 1
    return [_says("user", *map(text_of, messages[:taken])), *messages[taken:]]


def _arguments_as_text(messages: Messages) -> Messages:
    return [
        with_arguments(each, lambda given: given if isinstance(given, str) else _json_text(given))
        for each in messages
    ]


def _calls_as_text(messages: Messages) -> Messages:
    repaired = []
    for message in messages:
        if calls := [_json_text(call["function"]) for call in calls_of(message)]:
            message = message | _says(message["role"], text_of(message), *calls)
            del message["tool_calls"]
        repaired.append(message)
    return repaired


def _results_from_user(messages: Messages) -> Messages:
    repaired: Messages = []
    for are_results, run in groupby(messages, lambda each: each["role"] == "tool"):
        group = list(run)
        repaired += [_says("user", *map(text_of, group))] if are_results else group
    return repaired


def _texts_as_parts(messages: Messages) -> Messages:
    """Some vision models' templates read nothing else. A text with images becomes parts anyway."""
    return [
        each if has_images(each) else each | {"content": [{"type": "text", "text": text_of(each)}]}
        for each in messages
    ]


# Mildest first, which is also the order in which they apply.
REPAIRS: tuple[Repair, ...] = (
    _arguments_as_objects,
    _one_system_message,
    _stray_results_from_user,
    images_from_user,
    _no_empty_answers,
    _text_before_calls,
    _alternating_turns,
    _system_from_user,
    _arguments_as_text,
    _calls_as_text,
    _results_from_user,
    # Those two have made new turns.
    _alternating_turns,
    _texts_as_parts,
)
