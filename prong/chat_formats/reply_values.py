"""The JSON in a finished reply that must obey a schema: its calls' arguments, or its content."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from prong.chat_formats.events import CallArguments, CallStart, Content
from prong.chat_formats.lark import schema_text
from prong.chat_formats.reader import ReplyReader
from prong.chat_formats.tools import Schemas
from prong.engine.request import FinishReason, SentSchema, Structure


class ReplyValues:
    """Finds a reply's JSON for the check. `new_reader` must read it as the caller will get it."""

    def __init__(
        self, tools: Schemas, response: Structure | None, new_reader: Callable[[], ReplyReader]
    ) -> None:
        self._tools = {
            name: SentSchema(schema_text(schema), "tools", name) for name, schema in tools.items()
        }
        self._response = response.schemas() if response else []
        self._new_reader = new_reader

    def schemas(self) -> list[SentSchema]:
        return [*self._tools.values(), *self._response]

    def json_values(
        self, text: str, finish_reason: FinishReason
    ) -> Iterator[tuple[SentSchema, str]]:
        reader = self._new_reader()
        content: list[str] = []
        names: dict[int, str] = {}
        arguments: dict[int, list[str]] = defaultdict(list)
        for event in reader.feed(text) + reader.close(finish_reason == "length"):
            if isinstance(event, Content):
                content.append(event.text)
            elif isinstance(event, CallStart):
                names[event.index] = event.name
            elif isinstance(event, CallArguments):
                arguments[event.index].append(event.text)
        for index, name in names.items():
            if name in self._tools:
                yield self._tools[name], "".join(arguments[index])
        answer = "".join(content)
        if answer.strip() or not names:
            yield from ((schema, answer) for schema in self._response)
