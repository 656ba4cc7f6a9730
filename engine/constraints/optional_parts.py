"""Counts the parts of a grammar's patterns that may match nothing.

For a run of them, llguidance takes time and memory that grow with its square before it checks its
own limits: 1.6 GB for "a?" * 20000. That happens only when text reaches the run, on the engine's
thread, so the run has to be found beforehand. The count errs on the high side.
"""

import re
from collections import defaultdict
from graphlib import TopologicalSorter

_LITERAL = re.compile(r'"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\\n])*+/?')
# ?, *, {0,n}, and an empty alternative.
_IN_PATTERN = re.compile(r"(?<!\()\?|\\\(\?|\*|\{ *+0*+ *+[,}]|[(:|]\||\|\)")
_IN_LARK = re.compile(r"[?*\[]|\{ *+0*+ *+[,}]|~ *+0")
_DEFINITION = re.compile(r"^[ \t]*+[?!]?([\w-]++)[^:|\n]*+:", re.MULTILINE)
_NAME = re.compile(r"[\w-]+")


def most_optional_parts(lark: str) -> int:
    """The most optional parts in one pattern, or in a terminal with those it names written out."""
    most = 0

    def as_count(literal: re.Match[str]) -> str:
        nonlocal most
        count = len(_IN_PATTERN.findall(literal[0])) + (literal[0] == '""')
        most = max(most, count)
        return f" {'?' * count} "

    _, *pieces = _DEFINITION.split(_LITERAL.sub(as_count, lark))
    bodies: dict[str, list[str]] = defaultdict(list)
    for name, body in zip(pieces[::2], pieces[1::2], strict=True):
        if name.isupper():
            bodies[name].append(body)
    # A nested grammar may use a name again: here it stands for all its definitions together.
    named = {
        name: [each for each in _NAME.findall(" ".join(own)) if each in bodies]
        for name, own in bodies.items()
    }
    counts: dict[str, int] = {}
    for name in _in_order_of_use(named):
        own = len(_IN_LARK.findall(" ".join(bodies[name])))
        counts[name] = min(own + sum(counts.get(each, 0) for each in named[name]), 2**62)
    return max([most, *counts.values()])


def _in_order_of_use(named: dict[str, list[str]]) -> list[str]:
    try:
        return list(TopologicalSorter(named).static_order())
    except ValueError:  # A circle, which is llguidance's to judge.
        return list(named)
