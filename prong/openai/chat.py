"""`/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

from prong.chat_formats import (
    CallStart,
    ChatFormat,
    Content,
    Event,
    Reasoning,
    ReplyReader,
    StopCutter,
    allowed_tools,
)
from prong.engine.logprobs import TokenLogprob
from prong.engine.request import ContentStops, SamplingParams
from prong.engine.text.matching import MatchState
from prong.jobs.job import Chat, Job, parse_job
from prong.openai.chat_fields import ChatFields
from prong.openai.translation import Translation, json_list
from prong.service.choices import Choice, finite
from prong.service.off_loop import off_loop, parsed
from prong.service.submission import chat_ids, prepare_async

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.search.prepared_request import PreparedRequest
    from prong.engine.text.tokenizer import Tokenizer

# Enough of the prompt's end to show whether the template has opened a reasoning block.
_TAIL_TOKENS = 32
_EMPTY_MESSAGE: dict[str, Any] = {"role": "assistant", "content": ""}


async def translate_chat(
    engine: Engine, chat_format: ChatFormat, fields: ChatFields, native: dict[str, Any]
) -> Translation:
    job = await parsed(parse_job, native | fields.job_fields())
    [chat] = job.prompts
    assert isinstance(chat, Chat)

    def reworded() -> Chat:
        return replace(chat, messages=chat_format.template_messages(chat.messages, fields.tools))

    prompt = await chat_ids(engine, job, reworded)
    tail = engine.tokenizer.decode(prompt[-_TAIL_TOKENS:])

    tools, tool_choice = allowed_tools(fields.tools, fields.tool_choice)
    callable_tools = None if tool_choice == "none" else tools
    forced = tool_choice not in ("none", "auto")
    new_reader = partial(chat_format.reader, tail, callable_tools, forced)
    content_stops = chat_format.content_stops(tail, callable_tools, job.params.stop)
    params = _with_content_stops(job.params, content_stops, new_reader)
    asked = (tail, tools, tool_choice, fields.parallel_tool_calls, params.structure)
    skip = params.skip_special_tokens and not chat_format.needs_special_tokens(callable_tools)
    if fields.tools or params.structure:
        structure = await off_loop(lambda _: chat_format.structure(*asked))
    else:
        structure = chat_format.structure(*asked)
    enforced = replace(params, structure=structure, skip_special_tokens=skip)
    job = replace(job, prompts=[prompt], params=enforced)
    requests = await prepare_async(engine, job)
    return _ChatCompletion(engine.tokenizer, job, requests, fields, chat_format, new_reader)


def _with_content_stops(
    params: SamplingParams, stops: tuple[str, ...], new_reader: Callable[[], ReplyReader]
) -> SamplingParams:
    if not stops:
        return params
    return replace(
        params,
        stop=tuple(stop for stop in params.stop if stop not in stops),
        content_stops=ContentStops(stops, lambda: new_reader().content),
    )


@dataclass(slots=True)
class _Progress:
    reader: ReplyReader
    cutter: StopCutter | None
    has_calls: bool = False


class _ChatCompletion(Translation):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self,
        tokenizer: Tokenizer,
        job: Job,
        requests: list[PreparedRequest],
        fields: ChatFields,
        chat_format: ChatFormat,
        new_reader: Callable[[], ReplyReader],
    ) -> None:
        super().__init__(tokenizer, job, requests)
        self._include_reasoning = fields.include_reasoning
        self._parallel = fields.parallel_tool_calls
        self._format, self._new_reader = chat_format, new_reader
        self._progress: dict[int, _Progress] = {}
        stops = job.params.content_stops
        self._stops = MatchState.start(stops.texts) if stops else None

    def opening(self, index: int) -> dict[str, Any]:
        # Alone, as OpenAI sends it: its client counts a first entry's logprobs twice.
        return {"index": index, "delta": _EMPTY_MESSAGE, "finish_reason": None}

    def streamed(self, choice: Choice) -> dict[str, Any] | None:
        index, finish_reason = choice["index"], choice["finish_reason"]
        if (progress := self._progress.get(index)) is None:
            progress = self._progress[index] = self._begin()
        events = progress.reader.feed(choice["text"])
        if finish_reason:
            is_cut_off = self._format.is_cut_off(finish_reason, choice.get("stop_reason"))
            events = events + progress.reader.close(is_cut_off)
        if cutter := progress.cutter:
            events = cutter.cut(events, bool(finish_reason), choice.get("stop_reason"))
            # The reader may have held the stop back until the choice's end.
            if finish_reason and cutter.stop_reason is not None:
                finish_reason, choice = "stop", choice | {"stop_reason": cutter.stop_reason}
        delta = self._delta(events)
        progress.has_calls |= "tool_calls" in delta
        if finish_reason == "stop" and progress.has_calls:
            finish_reason = "tool_calls"
        entry = {"index": index, "delta": delta, "finish_reason": finish_reason}
        extras = self._extras(choice)
        if "logprobs" in choice:
            entry["logprobs"] = {
                "content": json_list(map(self._row, choice["logprobs"])),
                "refusal": None,
            }
        elif not (delta or finish_reason or extras):
            return None
        entry |= extras
        return entry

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

    def _begin(self) -> _Progress:
        if self._stops is None:
            return _Progress(self._new_reader(), None)
        params = self.job.params
        cutter = StopCutter(self._stops, params.include_stop_str_in_output, not params.min_tokens)
        return _Progress(self._new_reader(), cutter)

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

    def _row(self, row: TokenLogprob) -> dict[str, Any]:
        return self._token(*row[:2]) | {"top_logprobs": [*starmap(self._token, row.top)]}

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(token_id)
        return {
            "token": data.decode(errors="replace"),
            "logprob": finite(logprob),
            "bytes": [*data],
        }
