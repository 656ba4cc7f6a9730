"""Reading gpt-oss's replies: a series of messages, each with a channel and perhaps a recipient."""

import re

from prong.chat_formats.json_calls import Calls
from prong.chat_formats.source import Markers, Read
from prong.chat_formats.syntax import CHANNEL, CONSTRAIN, MESSAGE, NAME_CHARS, RECIPIENT, START

_HEADER_WORDS = re.compile(f"[ ={NAME_CHARS}]*")
_FUNCTION = re.compile(f"{re.escape(RECIPIENT)}([{NAME_CHARS}]+)")


def read_messages(calls: Calls, markers: Markers) -> Read[None]:
    source, writer = calls.source, calls.writer
    prose = writer.content
    # The prompt ends inside the first header.
    marker = yield from source.take(" to=")
    while True:
        if marker in (START, CHANNEL, " to="):
            source.hold(marker)
            yield from source.span(_HEADER_WORDS)
            while (yield from source.take(CHANNEL, CONSTRAIN)):
                yield from source.span(_HEADER_WORDS)
            is_whole = yield from source.take(MESSAGE)
            header = source.release()
            function = _FUNCTION.search(header)
            prose = writer.content
            if is_whole and function and calls.schemas:
                write = calls.start(function[1])
                yield from source.space()
                if (yield from source.peek("{")):
                    yield from calls.copy_arguments(write)
                else:
                    marker = yield from source.copy_until(markers, write)
                    continue
            elif not is_whole or "to=" in header:
                prose.write(header)
            elif f"{CHANNEL}analysis" in header:
                prose = writer.reasoning
                prose.meet_marker()
        marker = yield from source.copy_until(markers, prose.write)
        if not marker:
            return
        if prose is writer.reasoning:
            prose.meet_marker()
