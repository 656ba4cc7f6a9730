"""A response's items and events for each kind of block, written once with blanks for `%` to fill.

A stream has eight events however short it is, and a busy GPU makes tens of thousands a second.
"""

from typing import Any, NamedTuple

import orjson

from prong.service.block_replies import BlockKind, named_event


class Forms(NamedTuple):
    """One kind's JSON texts. `delta` is filled twice: for its block, and for each of its texts."""

    item: bytes
    opening: bytes
    delta: bytes
    closing: bytes


def _blank(form: str) -> orjson.Fragment:
    return orjson.Fragment(form.encode())


_INDEX, _TEXT = _blank("%(index)d"), _blank("%(text)b")
_NAME, _CALL_ID = _blank("%(name)b"), _blank("%(call_id)b")


def _event(name: str, number: str, /, **members: Any) -> bytes:
    return named_event(f"response.{name}", sequence_number=_blank(number), **members)


def _forms(prefix: str, topic: str, empty: Any, full: Any, part: Any, **done: Any) -> Forms:
    item_id = f"{prefix}_%(id)b%(index)04x"
    added = {"id": item_id, "status": "in_progress"} | empty
    item = added | {"status": "%(status)b"} | full
    place = {"item_id": item_id, "output_index": _INDEX} | ({"content_index": 0} if part else {})
    opening = _event("output_item.added", "%(first)d", output_index=_INDEX, item=added)
    closing = _event(f"{topic}.done", "%(first)d", **place, **done)
    if part:
        opening += _event("content_part.added", "%(second)d", **place, part=part | {"text": ""})
        closing += _event("content_part.done", "%(second)d", **place, part=part)
    last = "%(third)d" if part else "%(second)d"
    closing += _event("output_item.done", last, output_index=_INDEX, item=item)
    beside: dict[str, Any] = {"logprobs": []} if "logprobs" in done else {}
    delta = _event(f"{topic}.delta", "%%d", **place, delta=_blank("%%b"), **beside)
    return Forms(orjson.dumps(item), opening, delta, closing)


_THOUGHT = {"type": "reasoning_text", "text": _TEXT}
_OUTPUT = {"type": "output_text", "text": _TEXT, "annotations": [], "logprobs": []}
FORMS: dict[BlockKind, Forms] = {
    "reasoning": _forms(
        "rs",
        "reasoning_text",
        empty={"type": "reasoning", "summary": [], "content": []},
        full={"content": [_THOUGHT]},
        part=_THOUGHT,
        text=_TEXT,
    ),
    "text": _forms(
        "msg",
        "output_text",
        empty={"type": "message", "role": "assistant", "content": []},
        full={"content": [_OUTPUT]},
        part=_OUTPUT,
        text=_TEXT,
        logprobs=[],
    ),
    "call": _forms(
        "fc",
        "function_call_arguments",
        empty={"type": "function_call", "call_id": _CALL_ID, "name": _NAME, "arguments": ""},
        full={"arguments": _TEXT},
        part=None,
        name=_NAME,
        arguments=_TEXT,
    ),
}
# The events that hold the whole response, by their names' ends.
STATES = {
    name: _event(name, "%d", response=_blank("%b"))
    for name in ("created", "in_progress", "completed", "incomplete")
}
