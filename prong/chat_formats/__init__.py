"""Tool calls and reasoning in each model family's own syntax: reading it, and enforcing it."""

from prong.chat_formats.chat_format import ChatFormat
from prong.chat_formats.detection import detect_format
from prong.chat_formats.events import CallArguments, CallStart, Content, Event, Reasoning
from prong.chat_formats.reader import ReplyReader
from prong.chat_formats.stop_cutter import StopCutter
from prong.chat_formats.tools import allowed_tools

__all__ = [
    "CallArguments",
    "CallStart",
    "ChatFormat",
    "Content",
    "Event",
    "Reasoning",
    "ReplyReader",
    "StopCutter",
    "allowed_tools",
    "detect_format",
]
