"""What the readers of calls work on."""

import re
from dataclasses import dataclass

from prong.chat_formats.events import EventWriter
from prong.chat_formats.json_text import copy_brackets
from prong.chat_formats.source import Read, Sink, Source, markers_of
from prong.chat_formats.syntax import ARGUMENT_KEYS, NAME_CHARS, CallSyntax
from prong.chat_formats.tools import Schemas
from prong.chat_formats.value_schema import ValueSchema

NAME = re.compile(f"[{NAME_CHARS}]*")
# The keys that may stand beside the arguments of a call written as a JSON object.
OUTER_KEYS = ("name", "id", "type")

# What follows arguments that were closed too soon: the rest of a string, or another member.
_MORE_ARGUMENTS = re.compile(r"""[})]*(["']|<\|"\|>)|[\s})]*,\s*["']?(?P<key>[^"':=]+)""")
_MORE_ARGUMENTS_CHARS = 64


@dataclass
class Calls:
    """What a reader of tool calls works on. It starts after the opener, with the source holding,
    and releases what it has understood. Whatever is still held when it returns is prose."""

    source: Source
    writer: EventWriter
    syntax: CallSyntax
    schemas: Schemas

    def schema(self, name: str) -> ValueSchema:
        root = self.schemas.get(name, {"type": "object"})
        return ValueSchema(root, [root])

    def start(self, name: str) -> Sink:
        self.source.release()
        return self.writer.start_call(name)

    def copy_arguments(self, name: str, sink: Sink) -> Read[None]:
        """From the brace or parenthesis that is next."""
        syntax = self.syntax
        markers, is_gemma = (syntax.opener, syntax.closer), syntax.body == "gemma"
        if (yield from copy_brackets(self.source, sink, self.schema(name), markers, is_gemma)):
            yield from self.copy_stray_arguments(name, sink)

    def copy_stray_arguments(self, name: str, sink: Sink) -> Read[None]:
        """Arguments that go on past their end must not pass for a call with fewer."""
        more = _MORE_ARGUMENTS.match((yield from self.source.ahead(_MORE_ARGUMENTS_CHARS)))
        if more and more["key"] not in OUTER_KEYS:
            key = more["key"]
            if key is None or key in ARGUMENT_KEYS or key.rstrip() in self.schema(name).keys:
                yield from self.copy_rest(sink)

    def copy_rest(self, sink: Sink) -> Read[None]:
        """What is left of a call that cannot be read, as it is."""
        ends = [each for each in (self.syntax.opener, self.syntax.closer) if len(each) > 1]
        yield from self.source.copy_to(markers_of(*ends), sink)

    def close(self, *closers: str) -> Read[None]:
        """Takes those of `closers` that follow, in order, and then the syntax's own."""
        for closer in filter(None, (*closers, self.syntax.closer)):
            self.source.hold(self.source.release())
            if (yield from self.source.take_after_space(closer)):
                self.source.release()
