"""What a caller asks of the engine, and what it gets back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

from .logprobs import Logprobs

MAX_CHOICES = 1024
MAX_TOP_LOGPROBS = 20
MAX_BIAS_ENTRIES = 4096
# All the prompts of one call together.
MAX_CALL_TOKENS = 4_000_000
STRUCTURE_FIELD = "structured_outputs"

FinishReason = Literal["stop", "length"]
# Called between the small parts of a long preparation. It may raise, to end the preparation.
Tick = Callable[[], None]

# About what these take in JSON.
_DELTA_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 100, 7, 60


def go_on() -> None:
    """The tick of a preparation that nothing ends."""


class Picture(NamedTuple):
    """An image that a caller sent, whose size has been checked. `decode` gives it upright, as a
    PIL image in RGB, or raises RequestError."""

    # Of its file.
    digest: bytes
    decode: Callable[[], Any]
    # Where the caller put it.
    field: str


class SentSchema(NamedTuple):
    """A schema's JSON text, and where the caller put it."""

    text: str
    field: str
    tool: str | None = None


class EmbeddedJson(Protocol):
    """The JSON inside the answers of a grammar that was made from schemas."""

    def schemas(self) -> list[SentSchema]: ...

    def json_values(
        self, text: str, finish_reason: FinishReason
    ) -> Iterable[tuple[SentSchema, str]]:
        """Each JSON text in an answer, with the schema that it must obey."""


@dataclass(frozen=True)
class Structure:
    """A structured output. `spec` is a schema's JSON text, a pattern, a grammar or the options."""

    kind: Literal["json", "regex", "grammar", "choice"]
    spec: str | tuple[str, ...]
    # The job's field that it came in, which errors name.
    sent_as: str = field(default=STRUCTURE_FIELD, compare=False)
    embedded: EmbeddedJson | None = field(default=None, compare=False)
    # False for a grammar that was made from schemas and patterns alone.
    may_be_ambiguous: bool = field(default=True, compare=False)

    def schemas(self) -> list[SentSchema]:
        if self.embedded is not None:
            return self.embedded.schemas()
        return [SentSchema(str(self.spec), self.sent_as)] if self.kind == "json" else []

    def json_values(
        self, text: str, finish_reason: FinishReason
    ) -> Iterable[tuple[SentSchema, str]]:
        if self.embedded is not None:
            return self.embedded.json_values(text, finish_reason)
        return [(schema, text) for schema in self.schemas()]


@dataclass(frozen=True)
class ProcessorCall:
    """One of the operator's logits processors, as a job names it, and its arguments."""

    name: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)


# Takes a reply's text, piece by piece, and returns the content that each piece settles.
ContentReader = Callable[[str], str]


@dataclass(frozen=True)
class ContentStops:
    """Stop strings that count only in a reply's content. They end a choice, and cut no text."""

    texts: tuple[str, ...]
    new_reader: Callable[[], ContentReader]


@dataclass(frozen=True)
class SamplingParams:
    """How to generate. The caller checks types and ranges; the engine, what depends on the model.

    The fields from `temperature` to `repetition_penalty` take the model's default when None.
    """

    n: int = 1
    # How many are sampled, or the width of a beam search. None means n.
    best_of: int | None = None
    # None means the rest of the context.
    max_tokens: int | None = 256
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[str, ...] = ()
    no_repeat_ngram_size: int = 0
    stop: tuple[str, ...] = ()
    content_stops: ContentStops | None = None
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # Keep that many tokens; -1 keeps what the context can hold.
    truncate_prompt_tokens: int | None = None
    # The end that loses the rest.
    truncation_side: Literal["left", "right"] = "left"
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structure: Structure | None = None
    logits_processors: tuple[ProcessorCall, ...] = ()
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    # Every inner tuple must be met, by any one of its phrases.
    force_words: tuple[tuple[str, ...], ...] = ()
    # Jobs find each other's prefixes in the cache only if this is equal.
    cache_salt: str | None = None
    # The name of one of the operator's LoRA adapters.
    adapter: str | None = None


class OutputLimit(NamedTuple):
    """A bound on the output that a call holds back, past which it fails with `problem`."""

    most_bytes: float
    # What a token counts for. A character counts for one.
    token_bytes: float
    problem: str


@dataclass(slots=True)
class ChoiceDelta:
    """What is new in a choice. Unstreamed, one delta holds the whole choice."""

    index: int
    text: str
    token_ids: list[int]
    # The running total, these tokens included.
    output_tokens: int
    logprobs: Logprobs | None = None
    # On a choice's first delta only.
    prompt_logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    cumulative_logprob: float | None = None
    score: float | None = None
    # How many of its prompt's tokens the prefix cache supplied. The same on all of its deltas.
    cached_tokens: int = 0
    # An API may put these on a choice's first delta. They are never cut in two.
    prompt_token_ids: list[int] | None = None

    @property
    def size(self) -> int:
        """About how many bytes of JSON it makes."""
        size = _DELTA_BYTES + len(self.text) + _TOKEN_BYTES * len(self.token_ids)
        if self.logprobs is not None:
            size += _LOGPROB_BYTES * self.logprobs.entries
        if self.prompt_logprobs is not None:
            size += _LOGPROB_BYTES * self.prompt_logprobs.entries
        if self.prompt_token_ids is not None:
            size += _TOKEN_BYTES * len(self.prompt_token_ids)
        return size

    def halves(self) -> tuple["ChoiceDelta", "ChoiceDelta"] | None:
        """Two deltas that join to this one, or None if it is too small to cut.

        It is cut as one run: its prompt's rows, then its tokens, then its characters.
        """
        rows, tokens = len(self.prompt_logprobs or ()), len(self.token_ids)
        if not (cut := (rows + tokens + len(self.text)) // 2):
            return None
        token_cut, text_cut = min(max(cut - rows, 0), tokens), max(cut - rows - tokens, 0)
        count = self.output_tokens - tokens + token_cut
        first = ChoiceDelta(self.index, self.text[:text_cut], self.token_ids[:token_cut], count)
        second = replace(self, text=self.text[text_cut:], token_ids=self.token_ids[token_cut:])
        first.cached_tokens = self.cached_tokens
        first.prompt_token_ids, second.prompt_token_ids = self.prompt_token_ids, None
        if self.logprobs is not None:
            first.logprobs, second.logprobs = self.logprobs[:token_cut], self.logprobs[token_cut:]
        if self.prompt_logprobs is not None:
            first.prompt_logprobs = self.prompt_logprobs[:cut]
            second.prompt_logprobs = self.prompt_logprobs[cut:] or None
        return first, second

    def absorb(self, later: "ChoiceDelta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        if self.logprobs is not None and later.logprobs is not None:
            self.logprobs.packed += later.logprobs.packed
        self.output_tokens = later.output_tokens
        self.finish_reason = later.finish_reason
        self.stop_reason = later.stop_reason
        self.cumulative_logprob = later.cumulative_logprob
        self.score = later.score
