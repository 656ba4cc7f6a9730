"""`/v1/chat/completions`."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from prong.chat_formats import CallStart, Content, Event, Reasoning
from prong.engine.logprobs import Logprobs
from prong.engine.request import ChoiceDelta
from prong.jobs.job import parse_lenient_job
from prong.openai.chat_fields import ChatFields
from prong.openai.envelope import Envelope, ServedModel
from prong.service.chat_turn import ChatTurn, prepare_turn
from prong.service.choices import Choice, native_rows, worded_rows
from prong.service.off_loop import parsed
from prong.service.replies import json_list
from prong.service.token_usage import ChatUsage

_EMPTY_MESSAGE: dict[str, Any] = {"role": "assistant", "content": ""}


async def translate_chat(
    model: ServedModel, fields: ChatFields, native: dict[str, Any]
) -> Envelope:
    return _ChatCompletion(model, fields, await prepare_chat(model, fields, native))


async def prepare_chat(model: ServedModel, fields: ChatFields, native: dict[str, Any]) -> ChatTurn:
    job = await parsed(parse_lenient_job, native | fields.job_fields())
    tools = fields.tools, fields.tool_choice, fields.parallel_tool_calls
    return await prepare_turn(model.engine, model.chat_format, job, *tools)


class _ChatCompletion(Envelope):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: ServedModel, fields: ChatFields, turn: ChatTurn) -> None:
        super().__init__(model, fields, turn.job, turn.requests)
        self._include_reasoning = fields.include_reasoning
        self._parallel = fields.parallel_tool_calls
        self._turn = turn
        self._with_calls: set[int] = set()
        self.usage = ChatUsage(turn.requests, self._tokenizer, model.chat_format)
        # What vLLM says of the prompt beside `choices`: in the reply, or in a stream's first event.
        self._of_prompt: dict[str, Any] = {}
        if turn.job.return_token_ids:
            self._of_prompt["prompt_token_ids"] = turn.requests[0].prompt.token_ids

    def complete(self, delta: ChoiceDelta) -> ChoiceDelta:
        self.usage.add(delta)
        if delta.prompt_logprobs and not (delta.index or self.job.stream):
            self._of_prompt["prompt_logprobs"] = json_list(self._ranked(delta.prompt_logprobs))
        return delta

    def body(self, choices: Iterable[Choice]) -> bytes:
        return self._with_prompt(super().body(choices))

    def events(self, choices: list[Choice]) -> bytes:
        events = super().events(choices)
        return self._with_prompt(events) if self._of_prompt and events else events

    def _with_prompt(self, text: bytes) -> bytes:
        if not self._of_prompt:
            return text
        members, self._of_prompt = orjson.dumps(self._of_prompt)[1:-1], {}
        return text.replace(b',"choices":[', b',%b,"choices":[' % members, 1)

    def opening(self, index: int) -> dict[str, Any]:
        # Alone, as OpenAI sends it: its client counts a first entry's logprobs twice.
        return {"index": index, "delta": _EMPTY_MESSAGE, "finish_reason": None}

    def streamed(self, choice: Choice) -> dict[str, Any] | None:
        delta = self._delta(self._turn.read(choice))
        index, finish_reason = choice["index"], choice["finish_reason"]
        if "tool_calls" in delta:
            self._with_calls.add(index)
        if finish_reason == "stop" and index in self._with_calls:
            finish_reason = "tool_calls"
        entry: dict[str, Any] = {"index": index, "delta": delta, "finish_reason": finish_reason}
        extras = self._extras(choice)
        if "logprobs" in choice:
            rows = json_list(self._rows(choice["logprobs"]))
            entry["logprobs"] = {"content": rows, "refusal": None}
        elif not (delta or finish_reason or extras):
            return None
        return entry | extras

    def whole(self, choice: Choice) -> dict[str, Any]:
        """A stream of one entry, so that the two cannot differ."""
        entry = self.streamed(choice)
        assert entry is not None
        message = _EMPTY_MESSAGE | entry.pop("delta") | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return {"index": entry["index"], "message": message, "logprobs": None} | entry

    def _delta(self, events: list[Event]) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        for event in events:
            if isinstance(event, Content):
                delta["content"] = delta.get("content", "") + event.text
            elif isinstance(event, Reasoning):
                if self._include_reasoning:
                    text = delta.get("reasoning", "") + event.text
                    delta["reasoning_content"] = delta["reasoning"] = text
            elif self._parallel or event.index == 0:
                calls = delta.setdefault("tool_calls", [])
                if isinstance(event, CallStart):
                    named = {"id": event.id, "type": "function"}
                    function = {"name": event.name, "arguments": ""}
                    calls.append({"index": event.index, **named, "function": function})
                elif calls and calls[-1]["index"] == event.index:
                    calls[-1]["function"]["arguments"] += event.text
                else:
                    calls.append({"index": event.index, "function": {"arguments": event.text}})
        return delta

    def _rows(self, logprobs: Logprobs) -> Iterator[dict[str, Any]]:
        for own, top in filter(None, worded_rows(logprobs, self._entries)):
            own["top_logprobs"] = top
            yield own

    def _ranked(self, logprobs: Logprobs) -> Iterator[dict[str, Any] | None]:
        """vLLM's rows: by token id, the prompt's own first. Only alternatives have ranks."""
        for row in native_rows(logprobs, self._tokenizer.token_text):
            yield row and {
                str(each["token_id"]): {
                    "logprob": each["logprob"],
                    "rank": rank or None,
                    "decoded_token": each["token"],
                }
                for rank, each in enumerate([row, *row["top"]])
            }

    def _entries(self, ids: list[int], values: list[float]) -> list[dict[str, Any]]:
        text, data = self._tokenizer.token_text, self._tokenizer.token_bytes
        return [
            {"token": text(token_id), "logprob": value, "bytes": [*data(token_id)]}
            for token_id, value in zip(ids, values, strict=True)
        ]
