"""A chat's one reply as a series of blocks: reasoning, text and calls. It knows no API."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from prong.chat_formats import CallArguments, CallStart, Content, Event, Reasoning
from prong.engine.request import ChoiceDelta
from prong.service.chat_turn import ChatTurn
from prong.service.choices import Choice
from prong.service.replies import Translation
from prong.service.token_usage import TokenUsage

BlockKind = Literal["reasoning", "text", "call"]

_KINDS: dict[type, BlockKind] = {Reasoning: "reasoning", Content: "text", CallArguments: "call"}


@dataclass(slots=True)
class Block:
    """A run of one kind in a reply. A call's text is its arguments."""

    index: int
    kind: BlockKind
    pieces: list[str]
    call_id: str = ""
    name: str = ""
    # Whether the limit on tokens ended it.
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Translation):
    """Gathers the blocks in one way, streamed or not. An API supplies their wording."""

    # The latest, which in the end has the reason.
    choice: Choice

    def __init__(
        self, turn: ChatTurn, usage: TokenUsage, shows_reasoning: bool, parallel: bool
    ) -> None:
        self.usage = usage
        self.job, self.requests, self._turn = turn.job, turn.requests, turn
        self._shows_reasoning, self._parallel = shows_reasoning, parallel
        self._has_begun = False
        self.blocks: list[Block] = []

    @abstractmethod
    def whole(self) -> bytes:
        """The finished reply."""

    @abstractmethod
    def began(self) -> bytes:
        """The events before any block."""

    @abstractmethod
    def opened(self, block: Block) -> bytes:
        """The events before a block's text."""

    @abstractmethod
    def grown(self, block: Block, text: str) -> bytes:
        """The event for more of a block's text."""

    @abstractmethod
    def closed(self, block: Block) -> bytes:
        """The events after a block's text."""

    @abstractmethod
    def ended(self) -> bytes:
        """The events after every block."""

    def complete(self, delta: ChoiceDelta) -> ChoiceDelta:
        self.usage.add(delta)
        return delta

    def body(self, choices: Iterable[Choice]) -> bytes:
        [self.choice] = choices
        for event in self._read():
            self._add(event)
        self._finish()
        return self.whole()

    def events(self, choices: list[Choice]) -> bytes:
        parts: list[bytes] = []
        blocks = self.blocks
        for self.choice in choices:
            if not self._has_begun:
                self._has_begun = True
                parts.append(self.began())
            for event in self._read():
                if self._add(event):
                    parts += map(self.closed, blocks[-2:-1])
                    parts.append(self.opened(blocks[-1]))
                if not isinstance(event, CallStart):
                    parts.append(self.grown(blocks[-1], event.text))
        return b"".join(parts)

    def last_events(self) -> bytes:
        self._finish()
        return b"".join([*map(self.closed, self.blocks[-1:]), self.ended()])

    def _read(self) -> Iterable[Event]:
        events = self._turn.read(self.choice)
        return events if self._shows_reasoning and self._parallel else filter(self._shows, events)

    def _shows(self, event: Event) -> bool:
        if isinstance(event, Reasoning):
            return self._shows_reasoning
        return isinstance(event, Content) or self._parallel or event.index == 0

    def _add(self, event: Event) -> bool:
        """Returns whether the event began a block."""
        blocks = self.blocks
        if isinstance(event, CallStart):
            blocks.append(Block(len(blocks), "call", [], event.id, event.name))
            return True
        kind = _KINDS[type(event)]
        if is_new := not blocks or blocks[-1].kind != kind:
            blocks.append(Block(len(blocks), kind, []))
        blocks[-1].pieces.append(event.text)
        return is_new

    def _finish(self) -> None:
        if self.blocks:
            self.blocks[-1].is_cut_off = self.choice["finish_reason"] == "length"


def named_event(name: str, /, **members: Any) -> bytes:
    """A server-sent event whose data repeats its name as `type`."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), orjson.dumps({"type": name, **members}))
