"""Tools in a native chat: OpenAI's fields for them, and its message for each reply."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from prong.chat_formats import CallArguments, CallStart, ChatFormat, Content, Reasoning
from prong.engine.errors import RequestError
from prong.jobs.job import Chat, Job
from prong.openai.chat_fields import ChatFields
from prong.service.chat_turn import ChatTurn, prepare_turn
from prong.service.choices import Choice

if TYPE_CHECKING:
    from prong.engine.engine import Engine

TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")


class ToolUse(NamedTuple):
    """A chat with tools that is ready to run. Unless `parallel`, a reply has one call at most."""

    turn: ChatTurn
    parallel: bool

    def add_message(self, choice: Choice) -> None:
        """Gives a finished choice its `message`, which the next turn's chat can hold as it is."""
        events = self.turn.read(choice)
        content, reasoning = (
            "".join(each.text for each in events if isinstance(each, kind))
            for kind in (Content, Reasoning)
        )
        calls: list[dict[str, Any]] = []
        for event in events:
            if isinstance(event, CallStart):
                function = {"name": event.name, "arguments": ""}
                calls.append({"id": event.id, "type": "function", "function": function})
            elif isinstance(event, CallArguments):
                calls[event.index]["function"]["arguments"] += event.text
        choice["message"] = {"role": "assistant", "content": content}
        if reasoning:
            choice["message"] |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            choice["message"]["tool_calls"] = calls if self.parallel else calls[:1]
            if choice["finish_reason"] == "stop":
                choice["finish_reason"] = "tool_calls"


async def prepare_tool_use(
    engine: Engine, chat_format: ChatFormat, job: Job, given: dict[str, Any]
) -> ToolUse:
    """The job's chat as a turn with tools. `given` has some of `TOOL_FIELDS`."""
    [chat] = job.prompts
    if not isinstance(chat, Chat):
        raise RequestError(next(iter(given)), "needs messages or apply_chat_template")
    fields = ChatFields.parse({"messages": [], **given})
    if fields.tools:
        chat = replace(chat, template_kwargs=chat.template_kwargs | {"tools": fields.tools})
    use = fields.tools, fields.tool_choice, fields.parallel_tool_calls
    turn = await prepare_turn(engine, chat_format, replace(job, prompts=[chat]), *use)
    return ToolUse(turn, fields.parallel_tool_calls)
