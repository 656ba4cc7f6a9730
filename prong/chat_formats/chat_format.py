"""One model's way with tool calls and reasoning."""

from collections.abc import Mapping
from functools import partial

from prong.chat_formats.history import Message, template_messages
from prong.chat_formats.lark import Lark
from prong.chat_formats.reader import ReplyReader
from prong.chat_formats.reply_grammar import ReplyGrammar
from prong.chat_formats.syntax import HARMONY, PLAIN_JSON, CallSyntax, ReasoningSyntax
from prong.chat_formats.tools import (
    ToolChoice,
    Tools,
    chosen_name,
    has_strict_tool,
    schemas_by_name,
)
from prong.engine.errors import RequestError
from prong.engine.request import Structure
from prong.engine.text.matching import MatchState


class ChatFormat:
    """A model's tool and reasoning parsers, thread-safe. `special_ids` is by a token's text."""

    def __init__(
        self,
        calls: CallSyntax,
        reasoning: ReasoningSyntax | None,
        template: str,
        shows_tools: bool,
        special_ids: Mapping[str, int],
    ) -> None:
        self.calls = calls
        self.reasoning = reasoning
        self._template = template
        self._shows_tools = shows_tools
        self._special_ids = special_ids
        self._special_texts = frozenset(special_ids)
        self._special_calls = self._any_special(calls.opener, calls.closer, *calls.inner_markers)
        self._special_reasoning = reasoning is not None and self._any_special(
            reasoning.opener, reasoning.closer
        )
        markers = [*special_ids, calls.opener, calls.closer]
        markers += [reasoning.opener, reasoning.closer] if reasoning else []
        # The bracket that ends functools[...] is text first.
        self._markers = MatchState.start(marker for marker in markers if len(marker) > 1)

    def needs_special_tokens(self, tools: Tools | None) -> bool:
        """Whether the reader must be given text that was not cleared of special tokens."""
        return self._special_reasoning or (bool(tools) and self._special_calls)

    def reader(self, prompt_text_tail: str, tools: Tools | None, forced: bool) -> ReplyReader:
        """A reader for one choice. Without `tools`, calls stay content."""
        reads_calls = forced or self.calls is not PLAIN_JSON
        return ReplyReader(
            self.calls,
            schemas_by_name(tools) if tools and reads_calls else {},
            self.reasoning,
            self.reasoning is not None and self.reasoning.is_open_after(prompt_text_tail),
            self._special_texts if self.needs_special_tokens(tools) else frozenset(),
            is_strict=forced or has_strict_tool(tools or ()),
        )

    def content_stops(
        self, prompt_text_tail: str, tools: Tools | None, stops: tuple[str, ...]
    ) -> tuple[str, ...]:
        """Those of `stops` that the engine cannot simply look for in all of the reply's text.

        A stop that spells a marker or a special token is meant for that, which is no content.
        """
        if not tools and not self._may_reason(prompt_text_tail):
            return ()
        return tuple(stop for stop in stops if not self._markers.scan(stop)[1])

    def is_cut_off(self, finish_reason: str, stop_reason: object) -> bool:
        """Whether a reply was ended before the model could give its answer."""
        closer = self.reasoning.closer if self.reasoning else None
        stops_reasoning = closer and isinstance(stop_reason, str) and closer in stop_reason
        return finish_reason == "length" or bool(stops_reasoning)

    def structure(
        self,
        prompt_text_tail: str,
        tools: Tools | None,
        tool_choice: ToolChoice,
        parallel: bool,
        response: Structure | None,
    ) -> Structure | None:
        """What the reply must follow. `tools` and `tool_choice` are in OpenAI's form."""
        schemas = schemas_by_name(tools or ())
        name = chosen_name(tool_choice, schemas)
        forced = name is not None or tool_choice == "required"
        if forced and not schemas:
            raise RequestError("tool_choice", "requires a call, but no tools are listed")
        if name is not None:
            schemas = {name: schemas[name]}
        elif tool_choice == "none":
            schemas = {}
        if schemas:
            self._check_can_call(forced)
        if response is None and not forced and not (schemas and has_strict_tool(tools or ())):
            return None
        if not schemas and not self._may_reason(prompt_text_tail):
            return response
        grammar = ReplyGrammar(
            Lark(self._special_ids),
            self.calls,
            self.reasoning,
            schemas,
            forced,
            several=parallel and name is None and not self.calls.single,
            response=None if forced else response,
        )
        new_reader = partial(self.reader, prompt_text_tail, tools if schemas else None, forced)
        return grammar.structure(prompt_text_tail, new_reader)

    def template_messages(
        self, messages: list[Message], tools: Tools | None = None
    ) -> list[Message]:
        """`messages` as the template reads them. Phi-4-mini's looks for `tools` in a message."""
        return template_messages(messages, tools, self._template, self.calls, self.reasoning)

    def _check_can_call(self, forced: bool) -> None:
        if not self._shows_tools:
            raise RequestError(
                "tools",
                "this model's chat template cannot show tools; leave them out, "
                "or set CUSTOM_CHAT_TEMPLATE to one that can",
            )
        if self.calls is PLAIN_JSON and not forced:
            raise RequestError(
                "tool_choice",
                'this model\'s call syntax is not known; use "required" or name a function, '
                "or set TOOL_CALL_PARSER",
            )

    def _may_reason(self, prompt_text_tail: str) -> bool:
        if self.calls is HARMONY:
            return True
        return self.reasoning is not None and not self.reasoning.is_closed_after(prompt_text_tail)

    def _any_special(self, *markers: str) -> bool:
        return any(text in marker for marker in markers for text in self._special_texts)
