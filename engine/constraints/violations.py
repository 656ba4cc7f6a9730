"""Checks JSON against a canonical schema. It runs only in a checking process.

The schema is a stranger's program: it may take any time, memory or stack, and jsonschema-rs holds
the GIL meanwhile. The process is ended if it passes a limit.
"""

import os
import resource
import signal
import threading
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from .limits import MAX_CHECK_BYTES

if TYPE_CHECKING:
    from jsonschema_rs import JsonTextValidator, ValidationError

_STACK_BYTES = 64 << 20
_MAX_PATTERN_BYTES = 128 << 20
# In a path through a schema, a name follows these, and an index may follow others.
_MAPS = {"properties", "patternProperties", "dependencies", "dependentSchemas", "dependentRequired"}
# These only lead to the keyword that says what is wrong.
_LEADING = {"$ref", "allOf", "properties", "items", "prefixItems", "additionalProperties"}
_RENAMED = {"then": "if/then", "else": "if/else"}
_WRONG_BRANCH = ("type", "const", "enum")


class Violation(NamedTuple):
    """Where a text breaks its schema. Without `keywords`, it could not be read as JSON."""

    # Outermost first.
    keywords: tuple[str, ...] = ()
    # A JSON pointer to the value, with * for each name that the schema does not list.
    pointer: str = ""


class MalformedSchemaError(Exception):
    """The schema cannot be compiled. The message quotes none of it."""


def confine() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_CHECK_BYTES, MAX_CHECK_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    # A panic's message may quote the answer.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def check(schema: str, text: str, cpu_seconds: float) -> tuple[Violation | None, bool]:
    """Any violation, and whether the process has grown so far that it could fail the next check."""
    violation = find_violation(schema, text, cpu_seconds)
    return violation, psutil.Process().memory_info().rss > MAX_CHECK_BYTES // 4


def find_violation(schema: str, text: str, cpu_seconds: float) -> Violation | None:
    from jsonschema_rs import ValidationError

    # Its signal ends the process. It counts CPU time, so a busy machine fails no job.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        validator = _validator(schema)
        try:
            validator.validate(text)
        except ValidationError as error:
            return _described(_likeliest_cause(error))
        except ValueError:
            return Violation()
        return None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@lru_cache(maxsize=32)
def _validator(schema: str) -> "JsonTextValidator":
    import jsonschema_rs

    patterns = jsonschema_rs.FancyRegexOptions(size_limit=_MAX_PATTERN_BYTES, syntax="engine")
    try:
        return jsonschema_rs.JsonTextValidator(
            schema, validate_formats=True, pattern_options=patterns, offline=True
        )
    except jsonschema_rs.ValidationError as error:
        # All else was checked when the schema was made canonical.
        is_pattern = any(step in error.instance_path for step in ("pattern", "patternProperties"))
        raise MalformedSchemaError(
            "a pattern is malformed, or too large" if is_pattern else error.kind.name
        ) from None


def _likeliest_cause(error: "ValidationError") -> "ValidationError":
    """Where no branch of a union fits: the fault in the branch that the answer seems to mean."""
    branches: list[list[Any]] = getattr(error.kind, "context", [])
    if not branches or not all(branches):
        return error
    meant = [each for each in branches if not any(e.kind.name in _WRONG_BRANCH for e in each)]
    return _likeliest_cause(meant[0][0]) if meant else error


def _described(error: "ValidationError") -> Violation:
    keywords: list[str] = []
    listed = set()
    steps = iter(error.evaluation_path)
    for step in steps:
        if isinstance(step, str):
            keywords.append(_RENAMED.get(step, step))
            if step in _MAPS:
                listed.add(next(steps, None))
    *outer, last = keywords or ["false"]
    shown = [key if isinstance(key, int) or key in listed else "*" for key in error.instance_path]
    return Violation(
        tuple(dict.fromkeys([*(each for each in outer if each not in _LEADING), last])),
        "".join(f"/{key}" for key in shown),
    )
