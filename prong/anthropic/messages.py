"""`/v1/messages`, and its `count_tokens`."""

from contextlib import suppress
from typing import Any

import orjson

from prong.anthropic.message_fields import MessageFields
from prong.openai.chat_fields import ChatFields
from prong.openai.envelope import ServedModel
from prong.service.block_replies import Block, BlockReply, named_event
from prong.service.chat_turn import ChatTurn
from prong.service.job_log import JobLog
from prong.service.token_usage import ChatUsage

# Clients send reasoning back only if it has a signature. Nothing checks it here.
_SIGNATURE = "unsigned"
_PROSE_KEYS = {"reasoning": "thinking", "text": "text"}
_PING, _STOP = named_event("ping"), named_event("message_stop")


async def translate_message(
    model: ServedModel, fields: MessageFields, native: dict[str, Any]
) -> BlockReply:
    return _Message(model, *await fields.turn(model, native))


async def count_tokens(
    model: ServedModel, fields: MessageFields, native: dict[str, Any]
) -> dict[str, Any]:
    return {"input_tokens": await fields.count_tokens(model, native)}


class _Message(BlockReply):
    def __init__(self, model: ServedModel, turn: ChatTurn, chat: ChatFields) -> None:
        usage = ChatUsage(turn.requests, model.engine.tokenizer, model.chat_format)
        super().__init__(turn, usage, chat.include_reasoning, chat.parallel_tool_calls)
        self._head = {
            "id": f"msg_{JobLog.unstarted().reply_id}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }
        self._delta = b""

    def whole(self) -> bytes:
        content = [*map(_finished, self.blocks)]
        return orjson.dumps(
            {**self._head, "content": content, **self._reasons(), "usage": self._usage()}
        )

    def began(self) -> bytes:
        usage = self._input_usage() | {"output_tokens": 0}
        start: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        return named_event("message_start", message={**self._head, **start, "usage": usage})

    def opened(self, block: Block) -> bytes:
        if key := _PROSE_KEYS.get(block.kind):
            # Written once: a busy GPU makes tens of thousands of these a second.
            self._delta = _delta(block, f"{key}_delta", key, orjson.Fragment(b"%b"))
        return named_event("content_block_start", index=block.index, content_block=_empty(block))

    def grown(self, block: Block, text: str) -> bytes:
        # A call's input waits for its end: a client would raise on broken JSON, or cut it down.
        return _PING if block.kind == "call" else self._delta % orjson.dumps(text)

    def closed(self, block: Block) -> bytes:
        stop = named_event("content_block_stop", index=block.index)
        if block.kind == "call":
            return _delta(block, "input_json_delta", "partial_json", _input_json(block)) + stop
        if block.kind == "reasoning":
            return _delta(block, "signature_delta", "signature", _SIGNATURE) + stop
        return stop

    def ended(self) -> bytes:
        return named_event("message_delta", delta=self._reasons(), usage=self._usage()) + _STOP

    def _reasons(self) -> dict[str, Any]:
        reason, stop = "end_turn", None
        if self.choice["finish_reason"] == "length":
            reason = "max_tokens"
        elif any(block.kind == "call" for block in self.blocks):
            reason = "tool_use"
        elif isinstance(self.choice.get("stop_reason"), str):
            reason, stop = "stop_sequence", self.choice["stop_reason"]
        return {"stop_reason": reason, "stop_sequence": stop}

    def _input_usage(self) -> dict[str, Any]:
        usage = self.usage
        return {
            # Unlike OpenAI's, it leaves the cached ones out.
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> dict[str, Any]:
        usage = self.usage
        return self._input_usage() | {
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _empty(block: Block) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _finished(block: Block) -> dict[str, Any]:
    if block.kind == "call":
        return _empty(block) | {"input": orjson.Fragment(_input_json(block))}
    if block.kind == "reasoning":
        return _empty(block) | {"thinking": block.text, "signature": _SIGNATURE}
    return _empty(block) | {"text": block.text}


def _input_json(call: Block) -> str:
    """A call's input must be an object, so broken arguments go inside one that no tool takes."""
    text = call.text
    if not (text or call.is_cut_off):
        return "{}"
    with suppress(orjson.JSONDecodeError):
        if isinstance(orjson.loads(text), dict):
            return text
    return orjson.dumps({"INVALID_JSON": text}).decode()


def _delta(block: Block, kind: str, key: str, value: object) -> bytes:
    return named_event("content_block_delta", index=block.index, delta={"type": kind, key: value})
