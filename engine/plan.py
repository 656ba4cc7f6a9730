"""The plain values in which the host's side of a step meets the device's."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .errors import RequestError
from .token_mask import TokenMask

PAGE_SIZE = 16
# The device keeps the tokens that a row drew for its last 16 positions.
LONGEST_DRAFT = 15
# In place of a token id: whatever the step before draws for this row and position.
STILL_ON_DEVICE = -1
# In place of a draw's target: choose a token.
FREE = -1
# In place of the slot of a recurrent state: zeros, or what the row's position before left.
EMPTY_STATE, ROWS_LAST_STATE = -1, -2
_DRAW_NUMBERS = 5


def integers(numbers: list[int], code: str = "i") -> NDArray[Any]:
    """A list as a read-only array of that C type, in a third of the time that numpy takes."""
    return np.frombuffer(struct.Struct(f"{len(numbers)}{code}").pack(*numbers), code)


class RowFill(NamedTuple):
    """Points the first positions of some rows at pages that are already, or about to be, filled."""

    rows: list[int]
    pages: list[int]
    # The sliding-window layers' page for each of those, in a model that has any.
    window_pages: list[int]


class StateSlots(NamedTuple):
    """Where a span's recurrent state is read and left, and after how many tokens it is saved."""

    source: int
    target: int
    checkpoint_after: int = 0
    checkpoint: int = 0
    # So many last tokens may be wrong, and are left out of the target.
    guessed: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class PlacedImage:
    """An image in a prompt, from its first token with a feature to its last."""

    start: int
    stop: int
    # Of all that decides its features.
    digest: bytes
    # Its tokens attend to one another both ways, so a step computes all that remain of them.
    is_bidirectional: bool
    # What the text after it adds to an index, to find its position. Earlier images count too.
    rope_offset: int
    # For the device's side alone.
    features: Any


class ImageSpan(NamedTuple):
    """Some positions of a prompt that has images, and the index in the step of the first."""

    first_token: int
    positions: range
    images: tuple[PlacedImage, ...]


class AdapterRun(NamedTuple):
    """Consecutive tokens of a step, and the slot of their LoRA adapter."""

    tokens: range
    slot: int


@dataclass(slots=True)
class ForwardPlan:
    """The tokens of one forward pass. A span is a run of one row's tokens."""

    # `add_span`'s arguments, span after span.
    spans: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    # The pages that each span writes to, span after span.
    pages: list[int] = field(default_factory=list)
    fills: list[RowFill] = field(default_factory=list)
    # The sliding-window layers' page for each of `pages`.
    window_pages: list[int] = field(default_factory=list)
    # For recurrent layers, one for each span.
    state_slots: list[StateSlots] = field(default_factory=list)
    images: list[ImageSpan] = field(default_factory=list)
    # In order. The tokens between them have no adapter.
    adapters: list[AdapterRun] = field(default_factory=list)
    # For a drafting head: the index of a token, and the tokens that follow it and the next ones.
    # All other tokens are followed by what is drawn.
    following: list[tuple[int, list[int]]] = field(default_factory=list)

    def add_span(
        self,
        row: int,
        start: int,
        tokens: list[int],
        owner: int = 0,
        shared: int = 0,
        rope_offset: int = 0,
    ) -> None:
        """Adds a span of job `owner`. Its first `shared` positions are the previous span's."""
        self.spans += (row, start, len(tokens), owner, shared, rope_offset)
        self.token_ids += tokens

    def span_columns(self) -> NDArray[np.int32]:
        """Rows, starts, sizes, owners, shared positions and rope offsets."""
        return integers(self.spans).reshape(-1, 6).T


class DraftLane(NamedTuple):
    """One sequence's draft of `length` tokens. They follow its frontier: the last true token among
    those that the step before draws, from position `base` on, as it checks its `guesses`."""

    row: int
    base: int
    guesses: list[int]
    length: int
    # The token that predicts the one after `base`: in the window, and in the step before.
    first_token: int
    source: int


@dataclass(slots=True)
class DraftPlan:
    """A drafter's work before a step: once over `catch_up`, then over `window` for each token."""

    catch_up: ForwardPlan = field(default_factory=ForwardPlan)
    window: ForwardPlan = field(default_factory=ForwardPlan)
    lanes: list[DraftLane] = field(default_factory=list)


class DrafterProfile(NamedTuple):
    """What the scheduler must know of a drafter."""

    # A head takes in the model's hidden states at every step. A smaller model catches up alone.
    is_head: bool
    # A first estimate of one pass, as a share of a step.
    cost: float
    longest_draft: int
    # Otherwise drafts are always that long.
    is_adaptive: bool
    most_lanes: int
    most_catch_up: int
    # Each further token costs the model much, as where it reads experts of its own.
    tokens_are_costly: bool


def pack_bias(bias: Mapping[int, float]) -> NDArray[np.int32] | None:
    """Each id and then its value's bits, as the kernels read them."""
    return np.array([*bias.items()], "i4,f4").view(np.int32) if bias else None


@dataclass(slots=True, eq=False)
class SamplerConfig:
    """What is the same for every draw of a job."""

    prompt_length: int = 0
    # From `pack_bias`.
    bias: NDArray[np.int32] | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    top_logprobs: int = 0
    # Process log-softmax values, and list candidates in place of drawing one.
    beams: bool = False
    # The sampler keeps its record of these here, so that it goes when the job does.
    record: bytes = field(default=b"", init=False)


# Changes one draw's scores in place, on the host, given its row's tokens. Raises RequestError.
Hook = Callable[[list[int], Any], None]


class BeamRows(NamedTuple):
    """The rows of the slot table that hold one beam search's beams."""

    rows: list[int]
    # The positions at which beams can differ.
    start: int
    end: int


class BeamDraw(NamedTuple):
    """One step of a beam search, over consecutive draws: one for each living beam."""

    first_draw: int
    place: BeamRows
    scores: list[float]
    # For each beam, the tokens that would finish it.
    endings: list[TokenMask | None]
    # How many of a beam's endings may be candidates.
    most_endings: int
    # For each beam, tokens to list whatever their rank. With these the host selects the next
    # beams from a short list; with None the device does, and goes on without the host.
    wanted: list[TokenMask | None] | None
    # The lengths of runs of beams, each of which has its own best on that list, furthest first.
    stages: list[int]


@dataclass(slots=True)
class DrawPlan:
    """The draws of one step. A draw chooses, or scores, the token that follows a position."""

    # `add_draw`'s numbers, draw after draw.
    draws: list[int] = field(default_factory=list)
    configs: list[SamplerConfig] = field(default_factory=list)
    # These are keyed by the draw's index.
    masks: dict[int, TokenMask] = field(default_factory=dict)
    hooks: dict[int, tuple[Hook, list[int]]] = field(default_factory=dict)
    beams: list[BeamDraw] = field(default_factory=list)

    def add_draw(
        self,
        config: SamplerConfig,
        hidden: int,
        row: int,
        length: int,
        target: int = FREE,
        key: int = 0,
    ) -> None:
        """Adds a draw from the step's token number `hidden`. `length` is the row's up to that
        token, and `key` has 64 bits, for noise."""
        self.draws += (hidden, row, length, target, key)
        self.configs.append(config)

    def draw_numbers(self, run: range) -> NDArray[np.int64]:
        """For each of some draws, its hidden index, row, length, target and key."""
        numbers = self.draws[_DRAW_NUMBERS * run.start : _DRAW_NUMBERS * run.stop]
        return integers(numbers, "q").reshape(-1, _DRAW_NUMBERS)

    def drop_from(self, draw: int) -> None:
        """Takes back what a job had added before it failed."""
        del self.draws[_DRAW_NUMBERS * draw :], self.configs[draw:]
        self.masks = {index: mask for index, mask in self.masks.items() if index < draw}
        self.hooks = {index: hook for index, hook in self.hooks.items() if index < draw}


class Candidate(NamedTuple):
    """A beam extended by one token. `score` is the total that it would then have."""

    score: float
    token: int
    logprob: float
    # The index of its parent among the living beams.
    beam: int


class Candidates(NamedTuple):
    """One step's candidates in a beam search: those that go on, and those that would end."""

    # When the device selected, the next beams, in the order of their rows.
    unfinished: list[Candidate]
    finishing: list[Candidate]


@dataclass(slots=True)
class DrawResult:
    """The sampler's output for a `DrawPlan`, by the draw's index."""

    # Negative where there is none: every token was ruled out, or the draw is in `failures`.
    tokens: list[int]
    logprobs: list[float]
    # Packed as in `Logprobs`, and empty where none were asked for.
    top_logprobs: list[bytes]
    failures: dict[int, RequestError]
    # Keyed by a beam search's first draw.
    candidates: dict[int, Candidates]


class BeamMove(NamedTuple):
    """The host's selection: beam i continues the beam that was in row `parents[i]`."""

    place: BeamRows
    parents: list[int]
