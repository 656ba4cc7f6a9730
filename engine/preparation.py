"""Checks a request against the model, and does what is slow before the engine's thread sees it."""

import secrets
from collections.abc import Callable, Iterable
from threading import Lock
from typing import TYPE_CHECKING, Any

from prong.engine.constraints.answer_check import AnswerCheck
from prong.engine.constraints.catalogue import CatalogueConstraint
from prong.engine.constraints.compiler import StructureCompiler
from prong.engine.constraints.phrases import PhraseProgress
from prong.engine.errors import ContextTooLongError, EngineStoppedError, RequestError
from prong.engine.execution.buffers import Capacity
from prong.engine.models.description import ModelDescription
from prong.engine.plan import Rule
from prong.engine.request import MAX_BIAS_ENTRIES, MAX_CHOICES, MAX_TOP_LOGPROBS, SamplingParams
from prong.engine.sampling.processors import Processors
from prong.engine.search.request import Request
from prong.engine.search.token_filter import TokenFilter
from prong.engine.text.choice_text import ChoiceText
from prong.engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from prong.engine.constraints.checkers import Checkers

_FALLBACKS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class Preparer:
    def __init__(
        self,
        model: ModelDescription,
        tokenizer: Tokenizer,
        capacity: Capacity,
        processors: Processors,
        longest_beams: Callable[[int, int], int],
    ) -> None:
        self._model, self._tokenizer, self._capacity = model, tokenizer, capacity
        self._processors, self._longest_beams = processors, longest_beams
        self._eos_ids = frozenset(
            token for token in model.eos_ids | tokenizer.eos_ids if token < model.vocab_size
        )
        self._compiler = StructureCompiler(tokenizer, self._eos_ids)
        self._checkers: Checkers | None = None
        self._checkers_lock = Lock()
        self._is_closed = False

    def close(self) -> None:
        with self._checkers_lock:
            self._is_closed = True
        if self._checkers is not None:
            self._checkers.close()

    def prepare(self, prompt: list[int], params: SamplingParams) -> Request:
        prompt = self._fit_prompt(prompt, params.truncate_prompt_tokens)
        width = params.best_of or params.n
        self._check(prompt, params, width)
        room = self._capacity.context - len(prompt)
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        check = self._answer_check(params)
        constraint = self._compiler.compile(params.structure) if params.structure else None
        if isinstance(constraint, CatalogueConstraint) and not _max_tokens_ranks(params):
            max_tokens = min(max_tokens, constraint.most_tokens + 1)
        if params.force_words and not max_tokens:
            raise RequestError("force_words", "the prompt and max_tokens leave no room to say them")
        if params.use_beam_search and max_tokens:
            max_tokens = self._fit_beams(len(prompt), width, max_tokens, params.max_tokens is None)

        tokenizer, vocab_size = self._tokenizer, self._model.vocab_size
        spellings = (
            spelling
            for word in params.bad_words
            for spelling in tokenizer.spellings(word)
            if spelling and max(spelling) < vocab_size
        )
        calls, phrases = params.logits_processors, params.force_words
        text = ChoiceText.start(
            tokenizer,
            prompt,
            stops=params.stop,
            skip_special_tokens=params.skip_special_tokens,
            include_stop=params.include_stop_str_in_output,
            afresh=constraint is not None,
            content_stops=params.content_stops,
        )
        if params.use_beam_search:
            # The first call indexes the vocabulary, which must not hold up a step.
            text.stopping_tokens()
        return Request(
            prompt=prompt,
            params=params,
            seed=secrets.randbelow(2**53) if params.seed is None else params.seed,
            max_tokens=max_tokens,
            width=width,
            rule=self._rule(len(prompt), params),
            filter=TokenFilter(params, prompt, self._eos_ids, spellings, vocab_size),
            text=text,
            constraint=constraint,
            phrases=PhraseProgress.start(tokenizer, phrases) if phrases else None,
            make_hook=self._processors.hook_factory(calls) if calls else None,
            check=check,
        )

    def _answer_check(self, params: SamplingParams) -> AnswerCheck | None:
        if params.structure is None or not (schemas := params.structure.schemas()):
            return None
        with self._checkers_lock:
            if self._is_closed:
                raise EngineStoppedError("it was closed")
            if self._checkers is None:
                from prong.engine.constraints.checkers import Checkers

                self._checkers = Checkers()
        for schema in schemas:
            self._checkers.admit(schema)
        endings = {}
        if params.include_stop_str_in_output:
            skipped = self._tokenizer.special_ids if params.skip_special_tokens else frozenset()
            shown = self._eos_ids.union(params.stop_token_ids) - skipped
            endings = {token: self._tokenizer.token_text(token) for token in shown}
        return AnswerCheck(params.structure, self._checkers, endings)

    def _fit_prompt(self, prompt: list[int], keep: int | None) -> list[int]:
        context = self._capacity.context
        prompt = list(prompt[-(context if keep == -1 else keep) :] if keep else prompt)
        if not prompt:
            raise RequestError("prompt", "it has no tokens; at least one is needed")
        if len(prompt) > context:
            raise ContextTooLongError(
                "prompt",
                f"it has {len(prompt)} tokens, and the limit is {context}; shorten it, "
                "or set truncate_prompt_tokens",
            )
        return prompt

    def _check(self, prompt: list[int], params: SamplingParams, width: int) -> None:
        """What would otherwise reach past the end of a buffer."""
        self._check_ids("prompt", prompt)
        self._check_ids("logit_bias", params.logit_bias)
        self._check_ids("allowed_token_ids", params.allowed_token_ids or ())
        self._check_ids("stop_token_ids", params.stop_token_ids)
        for field, value, least, most in (
            ("n", params.n, 1, MAX_CHOICES),
            ("best_of", width, params.n, MAX_CHOICES),
            ("logprobs", params.logprobs or 0, 0, MAX_TOP_LOGPROBS),
            ("prompt_logprobs", params.prompt_logprobs or 0, 0, MAX_TOP_LOGPROBS),
            ("logit_bias", len(params.logit_bias), 0, MAX_BIAS_ENTRIES),
        ):
            if not least <= value <= most:
                raise RequestError(field, f"{value} is outside {least} to {most}")

    def _check_ids(self, field: str, ids: Iterable[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self._model.vocab_size:
                raise RequestError(
                    field,
                    f"token id {token} is outside this model's 0 to {self._model.vocab_size - 1}",
                )

    def _fit_beams(self, prompt_length: int, width: int, max_tokens: int, may_clip: bool) -> int:
        capacity = self._capacity
        if width > capacity.rows:
            raise RequestError(
                "beam_width",
                f"{width} is more than the {capacity.rows} sequences that this worker's memory and "
                "MAX_NUM_SEQS allow",
            )
        longest = self._longest_beams(prompt_length, width)
        if longest < (1 if may_clip else max_tokens):
            raise RequestError(
                "beam_width",
                f"{width} beams of {max_tokens} tokens can never fit this worker's cache, which "
                f"holds {longest} for each; lower the width or max_tokens",
            )
        return min(max_tokens, longest)

    def _rule(self, prompt_length: int, params: SamplingParams) -> Rule:
        defaults: dict[str, Any] = dict(self._model.sampling_defaults)
        if params.use_beam_search:
            defaults = {name: defaults[name] for name in defaults.keys() & {"repetition_penalty"}}
        given = {name: value for name in _FALLBACKS if (value := getattr(params, name)) is not None}
        chosen = _FALLBACKS | defaults | given
        vocab_size, top_k = self._model.vocab_size, int(chosen["top_k"])
        return Rule(
            prompt_length=prompt_length,
            bias=dict(params.logit_bias),
            repetition_penalty=chosen["repetition_penalty"],
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            temperature=chosen["temperature"] or float(params.use_beam_search),
            min_p=chosen["min_p"],
            top_k=top_k if 0 < top_k < vocab_size else 0,
            top_p=chosen["top_p"],
            top_logprobs=min(params.logprobs or 0, vocab_size),
            beams=params.use_beam_search,
        )


def _max_tokens_ranks(params: SamplingParams) -> bool:
    """Whether beams' results can depend on a max_tokens that no beam reaches.

    early_stopping "never" bounds a beam's score by it. While scores only fall, any length that no
    beam passes gives a true bound, and so the same results.
    """
    may_rise = (
        max(params.logit_bias.values(), default=0) > 0
        or min(params.presence_penalty, params.frequency_penalty) < 0
        or bool(params.logits_processors)
    )
    return params.early_stopping == "never" and params.length_penalty > 0 and may_rise
