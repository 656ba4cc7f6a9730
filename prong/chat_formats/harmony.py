"""Reading gpt-oss's replies: a series of messages, each with a channel and perhaps a recipient."""

import re

from prong.chat_formats.calls import Calls
from prong.chat_formats.source import Read, markers_of
from prong.chat_formats.syntax import CHANNEL, CONSTRAIN, END, MESSAGE, NAME_CHARS, START

_TO = " to="
# Where a header that lacks its end stops.
_NO_HEADER = ("", "{", START, END)
_CHANNELS = re.compile(rf"{re.escape(CHANNEL)}\s*(\w*)")
_ADDRESS = re.compile(rf"(?P<to>to\s*=\s*)?(?P<functions>functions\.)?(?P<name>[{NAME_CHARS}]+)")
# The words of a header that lacks its end. What is left of it is the message's text.
_MARKUP = re.compile(
    rf"{re.escape(START)}\s*(assistant)?|{re.escape(CHANNEL)}\s*(analysis|commentary|final)?"
    rf"|{re.escape(CONSTRAIN)}\s*\w*|\bto=[{NAME_CHARS}]*"
)


def read_messages(calls: Calls, dropped: frozenset[str]) -> Read[None]:
    """Reads a whole reply. `dropped` texts are left out of prose."""
    source, writer = calls.source, calls.writer
    markers = markers_of(START, CHANNEL, END, beside=dropped)
    prose = writer.content
    # The prompt ends inside the first header.
    marker = yield from source.take(_TO, _TO.lstrip())
    while True:
        if marker in (START, CHANNEL, _TO, _TO.lstrip()):
            header, is_whole = yield from _read_header(calls, marker, dropped)
            channels = _CHANNELS.findall(header) or [""]
            prose = writer.reasoning if channels[-1].startswith("analysis") else writer.content
            if prose is writer.reasoning or not is_whole:
                prose.meet_marker()
            name = _recipient(calls, header)
            if name and (is_whole or (yield from source.peek("{"))):
                write = calls.start(name)
                yield from source.space()
                if (yield from source.peek("{")):
                    yield from calls.copy_arguments(name, write)
                else:
                    marker = yield from source.copy_until(markers, write)
                    continue
            elif not is_whole:
                text = _MARKUP.sub("", header)
                # One word before a cut is the start of a header, more likely than a message.
                if len(text.split()) > 1 or (yield from source.ahead()) or not source.cut_off:
                    prose.write(text)
        marker = yield from source.copy_until(markers, prose.write)
        if not marker:
            return
        if prose is writer.reasoning:
            prose.meet_marker()


def _read_header(calls: Calls, start: str, dropped: frozenset[str]) -> Read[tuple[str, bool]]:
    """All up to the message, whatever it says, and whether the header's own end was found."""
    source, pieces = calls.source, [start]
    markers = markers_of(MESSAGE, START, CHANNEL, CONSTRAIN, END, "{", beside=dropped)
    while (marker := (yield from source.copy_to(markers, pieces.append))) not in _NO_HEADER:
        source.skip(len(marker))
        if marker == MESSAGE:
            break
        if marker in (CHANNEL, CONSTRAIN):
            pieces.append(marker)
    return "".join(pieces), marker == MESSAGE


def _recipient(calls: Calls, header: str) -> str | None:
    """The function that a header addresses. Other recipients, such as a browser, are not ours."""
    for found in _ADDRESS.finditer(header) if calls.schemas else ():
        name = found["name"] if found["name"] in calls.schemas else found["name"].rstrip(".:/-")
        signs = bool(found["to"]) + bool(found["functions"]) + (name in calls.schemas)
        if name and signs > 1:
            return name
    return None
