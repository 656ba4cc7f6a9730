"""A reply's blocks do not depend on where its stream is cut."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from prong.engine.request import SamplingParams
from prong.engine.text.matching import MatchState
from prong.service.block_replies import BlockReply
from prong.service.chat_turn import ChatTurn
from tests.chat_formats.families import FAMILIES, assistant, format_of, read, tool, written

TOOLS = [tool("f")]
TEXT = st.text("Q:a \n", max_size=8)


class Bracketed(BlockReply):
    def whole(self):
        return b"".join(self.opened(b) + b.text.encode() + self.closed(b) for b in self.blocks)

    def opened(self, block):
        return f"({block.index} {block.kind} {block.name}|".encode()

    def grown(self, block, text):
        return text.encode()

    def closed(self, block):
        return f"|{block.is_cut_off})".encode()

    def began(self):
        return b""

    ended = began


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    family=st.sampled_from(list(FAMILIES)),
    texts=st.tuples(TEXT, TEXT, TEXT),
    calls=st.integers(0, 2),
    stop=st.sampled_from([None, "Q:!", "\n!"]),
    lost=st.integers(0, 30),
    size=st.integers(1, 6),
)
def test_a_stream_has_the_whole_replys_blocks(family, texts, calls, stop, lost, size):
    chat_format, (content, reasoning, after) = format_of(family), texts
    text = written(family, assistant(content + ".", reasoning, [("f", {"k": 1})] * calls)) + after
    text, reason = text[: len(text) - lost], "length" if lost else "stop"

    def reply():
        stops = stop and MatchState.start([stop])
        job = SimpleNamespace(params=SamplingParams())
        turn = ChatTurn(job, [], chat_format, lambda: chat_format.reader("", TOOLS, False), stops)
        return Bracketed(turn, None, True, True)

    def choice(text, reason=None):
        return {"index": 0, "text": text, "finish_reason": reason}

    whole, stream = reply(), reply()
    pieces = [choice(text[at : at + size]) for at in range(0, len(text), size)]
    events = stream.events([*pieces, choice("", reason)]) + stream.last_events()
    assert events == whole.body([choice(text, reason)])
    expected = read(chat_format, [text], TOOLS, cut_off=bool(lost))
    assert "".join(b.text for b in whole.blocks if b.kind == "text") == expected.content
    assert all(block.name for block in whole.blocks if block.kind == "call")
