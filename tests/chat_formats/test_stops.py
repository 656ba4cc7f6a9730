"""Stop strings in a chat: the engine's watch and the front's cut, against a plain search."""

from hypothesis import given, settings
from hypothesis import strategies as st

from prong.chat_formats import StopCutter
from prong.engine.request import ContentStops
from prong.engine.text.content_stops import ContentWatch
from prong.engine.text.matching import MatchState
from tests.chat_formats.families import FAMILIES, assistant, format_of, joined, read, tool, written

TOOLS = [tool("f")]
TEXT = st.text("Q:a \n", max_size=12)


def generate(family, pieces, stops, unwatched=0, forks=()):
    """The reply, its stop, and how many pieces were drawn. No stop fires in the `unwatched`."""

    def new_reader():
        return format_of(family).reader("", TOOLS, False)

    watch = ContentWatch.start(ContentStops(stops, lambda: new_reader().content))
    reader, cutter = new_reader(), StopCutter(MatchState.start(stops), False, not unwatched)
    events = []
    for at, piece in enumerate(pieces):
        watch = watch.fork() if at in forks else watch
        fired = watch.push(piece, at >= unwatched)
        if has_ended := bool(fired) or at == len(pieces) - 1:
            events += cutter.cut(reader.feed(piece) + reader.close(False), has_ended, fired)
            return joined(events), cutter.stop_reason, at + 1
        events += cutter.cut(reader.feed(piece), has_ended, None)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    family=st.sampled_from(list(FAMILIES)),
    texts=st.tuples(TEXT, TEXT, TEXT),
    has_call=st.booleans(),
    stop=st.text("Q:a \n", min_size=1, max_size=2),
    size=st.integers(1, 5),
    forks=st.sets(st.integers(0, 60)),
)
def test_the_content_ends_at_its_first_stop(family, texts, has_call, stop, size, forks):
    content, reasoning, argument = texts
    text = written(family, assistant(content + ".", reasoning, [("f", {"k": argument})] * has_call))
    whole = read(format_of(family), [text], TOOLS)
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    reply, reason, drawn = generate(family, pieces, (stop,), forks=forks)
    assert (reply.content, reply.reasoning) == (whole.content.partition(stop)[0], whole.reasoning)
    if stop not in whole.content:
        assert (reply, reason, drawn) == (whole, None, len(pieces))
        return
    assert reason == stop
    assert stop not in format_of(family).reader("", TOOLS, False).content(
        "".join(pieces[: drawn - 1])
    )


def test_a_stop_within_min_tokens_stays_in_the_content():
    pieces = ["<think>Q:</think>", "a Q", ": b Q", ":", " c"]
    reply, reason, drawn = generate("hermes", pieces, ("Q:",), unwatched=3)
    assert (reply.content, reason, drawn) == ("a Q: b ", "Q:", 4)


def test_which_stops_watch_the_content_alone():
    stops = ("Q:", "</think>", "\n</tool_call>", "<|im_end|>", "]")
    assert format_of("hermes", "added").content_stops("", None, stops) == ("Q:", "]")
    assert format_of("functools").content_stops("", TOOLS, ("]",)) == ("]",)
    assert format_of("hermes").content_stops("</think>\n\n", None, stops) == ()
