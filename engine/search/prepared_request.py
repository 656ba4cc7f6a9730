"""A request that has been checked against the model and is ready to run."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from ..constraints.answer_check import AnswerCheck
from ..constraints.constraint import Constraint
from ..constraints.phrases import PhraseProgress
from ..plan import Hook, SamplerConfig
from ..request import SamplingParams
from ..scheduling.sequence_group import Prompt
from ..text.detokenizer import Detokenizer
from .token_filter import TokenFilter


class HostCost(Enum):
    """What one draw can cost the host, and so where that work is done."""

    # Microseconds: at once.
    SLIGHT = auto()
    # Milliseconds: on the engine's thread, for a limited time in each step.
    BOUNDED = auto()
    # Longer, in a call that cannot be interrupted: on another thread.
    UNBOUNDED = auto()


@dataclass(frozen=True, repr=False)
class PreparedRequest:
    """One prompt of a call. What does not depend on the prompt is shared with the others."""

    prompt: Prompt
    # The index of its first choice among the call's.
    first_index: int
    params: SamplingParams
    seed: int
    max_tokens: int
    # How many sequences are sampled, or the width of the beam search.
    width: int
    sampler_config: SamplerConfig
    filter: TokenFilter
    # Each choice forks its own from these.
    detokenizer: Detokenizer
    constraint: Constraint | None
    phrases: PhraseProgress | None
    make_hook: Callable[[], Hook] | None
    # For whoever reads the output stream, where the structure holds a schema.
    check: AnswerCheck | None
    host_cost: HostCost
