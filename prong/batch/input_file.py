"""A batch's input: JSON Lines, in any form that an editor or a shell saves them."""

import codecs
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from prong.engine.errors import RequestError, StartupError
from prong.jobs import limits
from prong.jobs.json_reading import read_json

# Bytes that cannot be decoded become a lone surrogate, so that they fail only their own line.
_MARK_UNDECODABLE = "prong.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udcff", error.end))
# Files that were joined have a BOM where each began.
_BLANK = " \t\r\n\ufeff"
_MAX_LINE_CHARS = limits.MAX_BODY_BYTES
_NUL_OR_MARK = re.compile("[\0\udcff]")


class Line(NamedTuple):
    """A line that is not empty, without the space around it. `number` counts all lines, from 1."""

    number: int
    text: str

    @property
    def digest(self) -> str:
        """The same in whichever encoding, and with whichever line ends, the file is saved."""
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()[:16]

    def read(self) -> dict[str, Any]:
        """Raises RequestError."""
        field = f"line {self.number}"
        if len(self.text) > _MAX_LINE_CHARS:
            raise RequestError(field, f"should have at most {_MAX_LINE_CHARS:,} characters")
        if _NUL_OR_MARK.search(self.text):
            raise RequestError(
                field, "is damaged, or in another encoding; save the whole file as UTF-8"
            )
        value = read_json(self.text.encode(), field)
        if not isinstance(value, dict):
            raise RequestError(field, "should be a JSON object")
        return value


class InputFile:
    """Iterating reads the lines from the start, one at a time."""

    def __init__(self, path: Path) -> None:
        """Raises OSError, or StartupError for a file that holds no job."""
        self.path = path
        # Before it is opened, which for a pipe would wait.
        if not stat.S_ISREG(path.stat().st_mode):
            raise StartupError(f"{path} should be a file, since a batch reads it more than once")
        self._version = self._read_version()
        with path.open("rb") as file:
            self._encoding = json.detect_encoding(file.read(4))
        self._check_format()

    def __iter__(self) -> Iterator[Line]:
        with self.path.open(encoding=self._encoding, errors=_MARK_UNDECODABLE) as file:
            number = 0
            while part := file.readline(_MAX_LINE_CHARS + 1):
                number += 1
                is_cut = len(part) > _MAX_LINE_CHARS and not part.endswith("\n")
                if text := part if is_cut else part.strip(_BLANK):
                    yield Line(number, text)
                while part and not part.endswith("\n"):
                    part = file.readline(_MAX_LINE_CHARS)

    def has_changed(self) -> bool:
        """Whether it has been written, replaced or removed since it was first opened."""
        return not self.path.exists() or self._read_version() != self._version

    def _read_version(self) -> tuple[int, int]:
        status = os.stat(self.path)
        return status.st_size, status.st_mtime_ns

    def _check_format(self) -> None:
        """Refuses a file of another kind, which would only get an error for each line."""
        first: RequestError | None = None
        for line in self:
            try:
                line.read()
                return
            except RequestError as error:
                if first is None and line.text == "[":
                    first = RequestError(error.field, "opens a JSON list")
                    break
                first = first or error
        if first:
            raise StartupError(f"{self.path} should hold one JSON object on each line ({first})")
