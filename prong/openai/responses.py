"""`/v1/responses`, with nothing stored."""

import time
from itertools import count
from typing import Any

import orjson

from prong.engine.errors import ContextTooLongError
from prong.openai.envelope import ServedModel
from prong.openai.errors import ErrorReply, error_details
from prong.openai.response_fields import RESPONSE_NAMES, ResponseFields
from prong.service.block_replies import Block, BlockReply, named_event
from prong.service.chat_turn import ChatTurn
from prong.service.job_log import JobLog
from prong.service.token_usage import ChatUsage

# An input that is truncated leaves the reply up to one part in this many of the context.
_REPLY_SHARE = 4
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
# What a block's `delta` and `done` events are named after.
_TOPICS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


async def translate_response(
    model: ServedModel, fields: ResponseFields, native: dict[str, Any]
) -> BlockReply:
    try:
        turn, _ = await fields.turn(model, native)
    except ContextTooLongError:
        if fields.truncation == "disabled":
            raise
        context = model.engine.max_model_len
        room = min(fields.max_output_tokens or context, context // _REPLY_SHARE)
        turn, _ = await fields.turn(model, native | {"truncate_prompt_tokens": context - room})
    return _Response(model, fields, turn)


async def count_input_tokens(
    model: ServedModel, fields: ResponseFields, native: dict[str, Any]
) -> dict[str, Any]:
    tokens = await fields.count_tokens(model, native)
    return {"object": "response.input_tokens", "input_tokens": tokens}


def response_error(error: Exception) -> ErrorReply:
    status, details = error_details(error, RESPONSE_NAMES)
    # The API's reference has the details at the top, and its client raises those under `error`.
    flat = {key: details[key] for key in ("message", "param", "code")}
    event = named_event("error", sequence_number=0, **flat, error=details)
    return ErrorReply(status, orjson.dumps({"error": details}), event)


class _Response(BlockReply):
    def __init__(self, model: ServedModel, fields: ResponseFields, turn: ChatTurn) -> None:
        usage = ChatUsage(turn.requests, model.engine.tokenizer, model.chat_format)
        super().__init__(turn, usage, fields.include_reasoning, fields.parallel_tool_calls)
        self._id, self._numbers = JobLog.unstarted().reply_id, count()
        params = self.job.params
        # No "error": null, since a job's output that has that key can pass for a failure.
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": fields.instructions,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": fields.tools,
            "tool_choice": fields.tool_choice,
            "parallel_tool_calls": fields.parallel_tool_calls,
            "reasoning": fields.reasoning,
            "text": {"format": {"type": "text"}} | (fields.text or {}),
            "truncation": fields.truncation,
            "metadata": fields.metadata or {},
            "previous_response_id": None,
            "background": False,
            "store": False,
        }
        self._delta = b""

    def whole(self) -> bytes:
        return orjson.dumps(self._finished())

    def began(self) -> bytes:
        response = orjson.Fragment(orjson.dumps(self._head))
        names = "response.created", "response.in_progress"
        return b"".join(self._event(name, response=response) for name in names)

    def opened(self, block: Block) -> bytes:
        place, item = self._place(block), self._item(block, None)
        # Written once: a busy GPU makes tens of thousands of these a second.
        start = named_event(f"{_TOPICS[block.kind]}.delta", **place, **_logprobs(block))
        self._delta = start.removesuffix(b"}\n\n") + b',"sequence_number":%d,"delta":%b}\n\n'
        events = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            return events
        return events + self._event("response.content_part.added", **place, part=_part(block, ""))

    def grown(self, block: Block, text: str) -> bytes:
        return self._delta % (next(self._numbers), orjson.dumps(text))

    def closed(self, block: Block) -> bytes:
        place, text, done = self._place(block), block.text, f"{_TOPICS[block.kind]}.done"
        if block.kind == "call":
            events = self._event(done, **place, name=block.name, arguments=text)
        else:
            events = self._event(done, **place, text=text, **_logprobs(block))
            events += self._event("response.content_part.done", **place, part=_part(block, text))
        item = self._item(block, text)
        return events + self._event(
            "response.output_item.done", output_index=block.index, item=item
        )

    def ended(self) -> bytes:
        response = self._finished()
        return self._event(f"response.{response['status']}", response=response)

    def _finished(self) -> dict[str, Any]:
        usage, is_cut_off = self.usage, self.choice["finish_reason"] == "length"
        return self._head | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": [self._item(block, block.text) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }

    def _item(self, block: Block, text: str | None) -> dict[str, Any]:
        """With no `text`, the item as it begins."""
        ending = "incomplete" if block.is_cut_off else "completed"
        item = {"id": self._item_id(block), "status": "in_progress" if text is None else ending}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": text or ""}
            return {"type": "function_call", **item, **call}
        content = [] if text is None else [_part(block, text)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index:04x}"

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _event(self, name: str, /, **members: Any) -> bytes:
        return named_event(name, sequence_number=next(self._numbers), **members)


def _part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _logprobs(block: Block) -> dict[str, Any]:
    return {"logprobs": []} if block.kind == "text" else {}
