"""`/v1/responses`, with nothing stored."""

import time
from typing import Any

import orjson

from prong.engine.errors import ContextTooLongError
from prong.openai.envelope import ServedModel
from prong.openai.errors import ErrorReply, error_details
from prong.openai.response_events import FORMS, STATES
from prong.openai.response_fields import RESPONSE_NAMES, ResponseFields
from prong.service.block_replies import Block, BlockReply, named_event
from prong.service.chat_turn import ChatTurn
from prong.service.job_log import JobLog
from prong.service.token_usage import ChatUsage

# An input that is truncated leaves the reply up to one part in this many of the context.
_REPLY_SHARE = 4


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

    def event(sent: int) -> bytes:
        return named_event("error", sequence_number=sent, **flat, error=details)

    return ErrorReply(status, orjson.dumps({"error": details}), event)


class _Response(BlockReply):
    def __init__(self, model: ServedModel, fields: ResponseFields, turn: ChatTurn) -> None:
        usage = ChatUsage(turn.requests, model.engine.tokenizer, model.chat_format)
        super().__init__(turn, usage, fields.include_reasoning, fields.parallel_tool_calls)
        self._id, self._sent = JobLog.unstarted().reply_id, 0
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
        self._id_bytes, self._delta = self._id.encode(), b""

    def whole(self) -> bytes:
        usage, is_cut_off = self.usage, self.choice["finish_reason"] == "length"
        items = b",".join([FORMS[block.kind].item % self._blanks(block) for block in self.blocks])
        ending = {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": orjson.Fragment(b"[%b]" % items),
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }
        return orjson.dumps(self._head | ending)

    def began(self) -> bytes:
        self._sent, response = 2, orjson.dumps(self._head)
        return STATES["created"] % (0, response) + STATES["in_progress"] % (1, response)

    def opened(self, block: Block) -> bytes:
        forms, blanks = FORMS[block.kind], self._blanks(block)
        self._delta = forms.delta % blanks
        self._sent += forms.opening.count(b"\n\n")
        return forms.opening % blanks

    def grown(self, block: Block, text: str) -> bytes:
        self._sent += 1
        return self._delta % (self._sent - 1, orjson.dumps(text))

    def closed(self, block: Block) -> bytes:
        closing, blanks = FORMS[block.kind].closing, self._blanks(block)
        self._sent += closing.count(b"\n\n")
        return closing % blanks

    def ended(self) -> bytes:
        status = "incomplete" if self.choice["finish_reason"] == "length" else "completed"
        return STATES[status] % (self._sent, self.whole())

    def _blanks(self, block: Block) -> dict[bytes, Any]:
        return {
            b"id": self._id_bytes,
            b"index": block.index,
            b"status": b"incomplete" if block.is_cut_off else b"completed",
            b"text": orjson.dumps(block.text),
            b"name": orjson.dumps(block.name),
            b"call_id": orjson.dumps(block.call_id),
            # The next events' sequence numbers.
            b"first": self._sent,
            b"second": self._sent + 1,
            b"third": self._sent + 2,
        }
