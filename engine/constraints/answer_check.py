"""Checks a job's finished answers against their schemas, for what the grammar let through."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ..errors import RequestError
from ..request import ChoiceDelta, FinishReason, SentSchema, Structure

if TYPE_CHECKING:
    from .checkers import Checkers
    from .violations import Violation


class Answer(NamedTuple):
    """A finished choice's text, without the token that ended it."""

    text: str
    finish_reason: FinishReason
    # Whether it ended where the grammar says that it may, and not at a stop or a length.
    is_whole: bool


@dataclass(repr=False)
class AnswerCheck:
    """Gathers one call's deltas into answers, and checks those against its structure's schemas."""

    structure: Structure
    checkers: Checkers
    # What each id that ends a choice adds to its text.
    endings: Mapping[int, str]
    # The text so far of each choice that has not ended.
    _pieces: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))

    def finished(self, deltas: Iterable[ChoiceDelta]) -> list[Answer]:
        """The answers that these deltas end, equal ones once."""
        answers = []
        for delta in deltas:
            self._pieces[delta.index].append(delta.text)
            if delta.finish_reason is not None:
                text = "".join(self._pieces.pop(delta.index))
                if delta.token_ids:
                    text = text.removesuffix(self.endings.get(delta.token_ids[-1], ""))
                is_whole = delta.finish_reason == "stop" and delta.stop_reason is None
                answers.append(Answer(text, delta.finish_reason, is_whole))
        return [*dict.fromkeys(answers)]

    def verify(self, answer: Answer) -> None:
        """Checks one answer, and blocks meanwhile. Its RequestError quotes nothing of it."""
        for schema, text in self.structure.json_values(answer.text, answer.finish_reason):
            # What was cut short is passed on as it is, and a number may have been.
            if not answer.is_whole and text[-1:].isdigit():
                continue
            violation = self.checkers.find_violation(schema, text)
            if violation is not None and (violation.keywords or answer.is_whole):
                raise RequestError(schema.field, _described(schema, violation))


def _described(schema: SentSchema, violation: Violation) -> str:
    subject = "the answer" if schema.tool is None else f"the call of {schema.tool}"
    if not violation.keywords:
        return f"{subject} cannot be read as JSON; it may be nested too deeply"
    place = f" at {violation.pointer}" if violation.pointer else ""
    return f"{subject} breaks the schema's {' > '.join(violation.keywords)}{place}"
