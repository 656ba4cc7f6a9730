"""A batch's output: a record for each answered line. It is all that a resumed batch knows."""

import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import orjson

from prong.batch.input_file import InputFile, Line
from prong.engine.errors import StartupError

_RECORD_START = b'{"line":'
_START_AGAIN = "or name a new output file"


class OutputFile:
    """The records of one input and model, open for more. One process at a time can hold it."""

    def __init__(self, path: Path, source: InputFile, model: str) -> None:
        """Checks the records that are there against `source`. Raises OSError or StartupError."""
        self.path, self._source, self._model = path, source, model
        self.records = self.failures = 0
        # Every line up to this one has a record, but for those here: as a rule, the few that were
        # running when the batch stopped. Each has its digest.
        self._last_answered = 0
        self._passed_over: dict[int, str] = {}
        if path.exists() and path.samefile(source.path):
            raise StartupError(f"{path} is the input too: name another file for the output")
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} should be a file, since a batch resumes from it")
        # Unbuffered, so that a kill loses no finished record.
        self._file = path.open("ab", buffering=0)
        try:
            self._lock()
            with path.open("rb") as file:
                self._file.truncate(self._resume(file))
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def unanswered(self) -> Iterator[Line]:
        """The input's lines that had no record when this was opened."""
        for line in self._source:
            if line.number > self._last_answered or line.number in self._passed_over:
                yield line

    def append(self, line: Line, result: dict[str, Any]) -> None:
        record = {"line": line.number, "digest": line.digest, "model": self._model, **result}
        rest = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
        while rest:
            rest = rest[self._file.write(rest) :]
        self._count(record)

    def sync(self) -> None:
        """Makes the records so far outlast the machine, and not only the process."""
        os.fsync(self._file.fileno())

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another batch is writing {self.path}: wait for it") from None

    def _count(self, record: dict[str, Any]) -> None:
        self.records += 1
        self.failures += record.get("error") is not None

    def _resume(self, file: BinaryIO) -> int:
        """Notes the lines that have records, and returns where the last whole record ends."""
        lines, end = iter(self._source), 0
        for place, text in enumerate(file, 1):
            if not text.endswith(b"\n") and _is_torn(text):
                break
            end += len(text)
            if text.strip():
                self._match(self._read_record(text, place), lines)
        return end

    def _read_record(self, text: bytes, place: int) -> dict[str, Any]:
        try:
            record = json.loads(text)
            is_record = type(record["line"]) is int and record.keys() >= {"digest", "model"}
        except (ValueError, TypeError, KeyError, RecursionError):
            is_record = False
        if not (is_record and text.endswith(b"\n")):
            raise StartupError(
                f"{self.path} exists, and its line {place} is not a batch's record in UTF-8: "
                f"delete that line, {_START_AGAIN}"
            )
        return record

    def _match(self, record: dict[str, Any], lines: Iterator[Line]) -> None:
        number = record["line"]
        if record["model"] != self._model:
            raise StartupError(
                f"{self.path} has results of {record['model']}, and this batch would add those of "
                f"{self._model}: use the same model, {_START_AGAIN}"
            )
        while self._last_answered < number and (line := next(lines, None)):
            self._last_answered, self._passed_over[line.number] = line.number, line.digest
        if self._passed_over.pop(number, None) != record["digest"]:
            raise StartupError(
                f"line {number} of {self._source.path} has changed since {self.path} answered it, "
                f"or has two records there: restore the line, delete its record, {_START_AGAIN}"
            )
        self._count(record)


def _is_torn(text: bytes) -> bool:
    """Whether this is what a kill left of a record. A machine's crash can leave zeros."""
    return _RECORD_START.startswith(text.partition(b"\0")[0][: len(_RECORD_START)])
