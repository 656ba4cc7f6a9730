"""One turn of a chat, for any API: its prompt, its grammar, and the reading of each reply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from prong.chat_formats import ChatFormat, Event, ReplyReader, StopCutter, allowed_tools
from prong.chat_formats.tools import ToolChoice, Tools
from prong.engine.request import ContentStops
from prong.engine.text.matching import MatchState
from prong.jobs.job import Job
from prong.service.choices import Choice
from prong.service.off_loop import off_loop
from prong.service.prepare_job import chat_prompt, prepare_async

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.search.prepared_request import PreparedRequest

# Enough of the prompt's end to show whether the template has opened a reasoning block.
_TAIL_TOKENS = 32


@dataclass(repr=False)
class ChatTurn:
    """A chat that is ready to run. `read` turns its choices into content, reasoning and calls."""

    job: Job
    requests: list[PreparedRequest]
    _format: ChatFormat
    _new_reader: Callable[[], ReplyReader]
    _stops: MatchState | None
    _readers: dict[int, tuple[ReplyReader, StopCutter | None]] = field(default_factory=dict)

    def read(self, choice: Choice) -> list[Event]:
        """The events in a choice's new text. It corrects the choice's reasons for ending."""
        index, finish_reason = choice["index"], choice["finish_reason"]
        if index not in self._readers:
            params = self.job.params
            options = params.include_stop_str_in_output, not params.min_tokens
            cutter = None if self._stops is None else StopCutter(self._stops, *options)
            self._readers[index] = self._new_reader(), cutter
        reader, cutter = self._readers.pop(index) if finish_reason else self._readers[index]
        events, stop_reason = reader.feed(choice["text"]), choice.get("stop_reason")
        if finish_reason:
            events = events + reader.close(self._format.is_cut_off(finish_reason, stop_reason))
        if cutter:
            events = cutter.cut(events, bool(finish_reason), stop_reason)
            # The reader may have held the stop back until the choice's end.
            if finish_reason and cutter.stop_reason is not None:
                choice["finish_reason"], choice["stop_reason"] = "stop", cutter.stop_reason
        return events


async def prepare_turn(
    engine: Engine, chat_format: ChatFormat, job: Job, tools: Tools | None, choice: ToolChoice,
    parallel: bool,
) -> ChatTurn:  # fmt: skip
    """Renders a chat and prepares its requests. `tools` and `choice` are in OpenAI's form."""
    params = job.params
    prompt = await chat_prompt(engine, job, partial(chat_format.template_messages, tools=tools))
    ids = prompt if isinstance(prompt, list) else prompt.token_ids
    tail = engine.tokenizer.decode(ids[-_TAIL_TOKENS:])
    allowed, choice = allowed_tools(tools, choice)
    callable_tools = None if choice == "none" else allowed
    new_reader = partial(chat_format.reader, tail, callable_tools, choice not in ("none", "auto"))
    stops = chat_format.content_stops(tail, callable_tools, params.stop)
    grammar = partial(chat_format.structure, tail, allowed, choice, parallel, params.structure)
    keeps_special = chat_format.needs_special_tokens(callable_tools)
    params = replace(
        params,
        stop=tuple(stop for stop in params.stop if stop not in stops),
        content_stops=ContentStops(stops, lambda: new_reader().content) if stops else None,
        structure=await off_loop(lambda _: grammar()) if tools or params.structure else grammar(),
        skip_special_tokens=params.skip_special_tokens and not keeps_special,
    )
    job = replace(job, prompts=[prompt], params=params)
    requests = await prepare_async(engine, job)
    return ChatTurn(
        job, requests, chat_format, new_reader, MatchState.start(stops) if stops else None
    )
