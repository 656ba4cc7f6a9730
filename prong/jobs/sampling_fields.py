"""A job's sampling fields: their types, their ranges and how they bear on each other."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from prong.engine.errors import RequestError
from prong.engine.request import (
    MAX_BIAS_ENTRIES,
    MAX_CHOICES,
    MAX_TOP_LOGPROBS,
    ProcessorCall,
    SamplingParams,
)
from prong.jobs import limits
from prong.jobs.field_types import (
    MAX_INT32,
    NOT_BOOL,
    ONE_OR_MANY,
    Count,
    JsonObject,
    Many,
    Text,
    TokenId,
    TokenSet,
)
from prong.jobs.structure_fields import StructureFields
from prong.jobs.validation import Fields


def _few_biases(biases: Any) -> Any:
    # pydantic would validate every entry before it counted them.
    if isinstance(biases, dict) and len(biases) > MAX_BIAS_ENTRIES:
        raise ValueError(f"should have at most {MAX_BIAS_ENTRIES:,} entries")
    if isinstance(biases, dict) and bool in {*map(type, biases), *map(type, biases.values())}:
        raise ValueError("should hold numbers, not true or false")
    return biases


def _bool_or_never(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError('should be true, false or "never"') from None


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("should be at least 1, or -1 for all that the context holds")
    return count


_Width = Annotated[int, Field(ge=1, le=MAX_CHOICES), NOT_BOOL]
_Fraction = Annotated[float, Field(ge=0, le=1), NOT_BOOL]
_Penalty = Annotated[float, Field(ge=-2, le=2), NOT_BOOL]
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), NOT_BOOL]
# Past any vocabulary it is off; so is -1, which the engine spells 0.
_TopK = Annotated[
    int, Field(ge=-1), NOT_BOOL, AfterValidator(lambda k: k if 0 < k <= MAX_INT32 else 0)
]
_Seed = Annotated[
    int,
    Field(ge=-(2**63), le=2**63 - 1),
    NOT_BOOL,
    AfterValidator(lambda seed: None if seed == -1 else seed),
]
_Biases = Annotated[
    dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)
]
_FROZEN = AfterValidator(tuple)
_Stop = Annotated[str, Field(max_length=limits.MAX_STOP_CHARS)]
# Forms send an empty string for a field that was left blank.
_Stops = Annotated[
    Many[_Stop],
    Field(max_length=limits.MAX_STOPS),
    ONE_OR_MANY,
    AfterValidator(lambda stops: tuple(filter(None, stops))),
]
_Phrase = Annotated[str, Field(min_length=1, max_length=limits.MAX_PHRASE_CHARS)]
_BadWords = Annotated[Many[_Phrase], Field(max_length=limits.MAX_BAD_WORDS), ONE_OR_MANY, _FROZEN]
_Alternatives = Annotated[
    Many[_Phrase],
    Field(min_length=1, max_length=limits.MAX_FORCED_ALTERNATIVES),
    ONE_OR_MANY,
    _FROZEN,
]
_ForceWords = Annotated[
    Many[_Alternatives], Field(max_length=limits.MAX_FORCED_GROUPS), ONE_OR_MANY, _FROZEN
]


class _Processor(Fields):
    name: Text
    kwargs: JsonObject = Field(default_factory=dict)


_Processors = Annotated[
    Many[_Processor],
    Field(max_length=limits.MAX_PROCESSOR_CALLS),
    AfterValidator(lambda calls: tuple(ProcessorCall(call.name, call.kwargs) for call in calls)),
]


class SamplingFields(StructureFields):
    """`SamplingParams` as a job spells them. A field that is None takes its default there."""

    # It is `adapter` there, which `with_adapter` then checks.
    model: Text | None = None
    n: _Width | None = None
    best_of: _Width | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    # These bounds keep scaled logits finite in float32.
    temperature: Annotated[float, Field(ge=0, le=1e6), NOT_BOOL] | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6), NOT_BOOL] | None = None
    top_k: _TopK | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    seed: _Seed | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: _Biases | None = None
    allowed_token_ids: Annotated[TokenSet, Field(min_length=1), _FROZEN] | None = None
    bad_words: _BadWords | None = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=MAX_INT32), NOT_BOOL] | None = None
    stop: _Stops | None = None
    stop_token_ids: Annotated[TokenSet, _FROZEN] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    # As with vLLM's fast tokenizers, this changes nothing.
    spaces_between_special_tokens: bool | None = None
    truncate_prompt_tokens: (
        Annotated[int, Field(ge=-1), NOT_BOOL, AfterValidator(_not_zero)] | None
    ) = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    logprobs: _TopCount | None = None
    prompt_logprobs: _TopCount | None = None
    return_token_ids: bool = False
    logits_processors: _Processors | None = None
    use_beam_search: bool | None = None
    beam_width: _Width | None = None
    length_penalty: Annotated[float, Field(ge=-10, le=10), NOT_BOOL] | None = None
    early_stopping: Annotated[bool | Literal["never"], WrapValidator(_bool_or_never)] | None = None
    force_words: _ForceWords | None = None
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    def params(self, *, chat: bool) -> SamplingParams:
        given = {
            name: value
            for name in self.model_fields_set & SamplingParams.__dataclass_fields__.keys()
            if (value := getattr(self, name)) is not None
        }
        if chat:
            given.setdefault("max_tokens", None)
        if self.beam_width is not None:
            if self.use_beam_search is False:
                raise RequestError("beam_width", "asks for beams, but use_beam_search is false")
            if self.best_of not in (None, self.beam_width):
                raise RequestError("beam_width", "differs from best_of; give one of the two")
            given |= {"use_beam_search": True, "best_of": self.beam_width}
        params = SamplingParams(**given, adapter=self.model, structure=self.structure())
        _check_counts(params, width_field="beam_width" if self.beam_width else "best_of")
        _check_beam_fields(params)
        return params


def _check_counts(params: SamplingParams, width_field: str) -> None:
    if params.best_of is not None and params.best_of < params.n:
        raise RequestError(width_field, f"should be at least n, which is {params.n}")
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise RequestError(
            "min_tokens", f"should be at most max_tokens, which is {params.max_tokens}"
        )


def _check_beam_fields(params: SamplingParams) -> None:
    if params.use_beam_search:
        if params.max_tokens == 0:
            raise RequestError("max_tokens", "should be at least 1 in a beam search")
        return
    for name in ("force_words", "early_stopping"):
        if getattr(params, name):
            raise RequestError(name, "works only in a beam search; set beam_width")
    if params.length_penalty != 1 and params.best_of is None:
        raise RequestError("length_penalty", "ranks choices, so it needs best_of or beam_width")
