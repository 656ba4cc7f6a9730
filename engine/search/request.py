"""A request that has been checked against the model and is ready to run."""

from collections.abc import Callable
from dataclasses import dataclass

from prong.engine.constraints.answer_check import AnswerCheck
from prong.engine.constraints.constraint import Constraint
from prong.engine.constraints.phrases import PhraseProgress
from prong.engine.plan import Hook, Rule
from prong.engine.request import SamplingParams
from prong.engine.search.token_filter import TokenFilter
from prong.engine.text.choice_text import ChoiceText


@dataclass(frozen=True, repr=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int
    # How many sequences are sampled, or the width of the beam search.
    width: int
    rule: Rule
    filter: TokenFilter
    # Each choice forks its own from these.
    text: ChoiceText
    constraint: Constraint | None
    phrases: PhraseProgress | None
    make_hook: Callable[[], Hook] | None
    # For whoever reads the reply, where the structure holds a schema.
    check: AnswerCheck | None
