"""Checks a request against the model, and does what is slow before the engine's thread sees it."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any

from .constraints.answer_check import AnswerCheck
from .constraints.catalogue import CatalogueConstraint
from .constraints.compiler import StructureCompiler
from .constraints.constraint import Constraint
from .constraints.phrases import PhraseProgress
from .errors import EngineStoppedError, RequestError
from .execution.capacity import Capacity
from .models.config.description import ModelDescription
from .plan import SamplerConfig, pack_bias
from .request import (
    MAX_BIAS_ENTRIES,
    MAX_CALL_TOKENS,
    MAX_CHOICES,
    MAX_TOP_LOGPROBS,
    SamplingParams,
    Tick,
    go_on,
)
from .sampling.processors import Processors
from .scheduling.adapter_slots import Adapter, AdapterSlots
from .scheduling.pages import salted
from .scheduling.sequence_group import Prompt
from .search.prepared_request import HostCost, PreparedRequest
from .search.token_filter import TokenFilter
from .text.detokenizer import Detokenizer
from .text.tokenizer import Tokenizer
from .text.truncation import fitted_ids

if TYPE_CHECKING:
    from .constraints.checkers import Checkers

_FALLBACKS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# Characters or options. Past this, one mask can outlast a step's turn.
_LARGE_STRUCTURE = 10_000


class Preparer:
    """Makes `PreparedRequest`s on its callers' threads, as vLLM's input processor does."""

    def __init__(
        self,
        model: ModelDescription,
        tokenizer: Tokenizer,
        capacity: Capacity,
        processors: Processors,
        longest_beams: Callable[[int, int], int],
        adapters: AdapterSlots | None,
    ) -> None:
        self._adapters = adapters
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

    def prepare(
        self, prompts: Iterable[list[int] | Prompt], params: SamplingParams, tick: Tick = go_on
    ) -> list[PreparedRequest]:
        """A request for each prompt. What they share is made once."""
        width = params.best_of or params.n
        adapter = self._adapter(params.adapter)
        fitted = self._fit_prompts(prompts, params, tick)
        self._check(params, width)
        check = self._answer_check(params)
        structure = params.structure
        constraint = self._compiler.compile(structure, tick) if structure else None
        lengths = [self._max_tokens(len(prompt), params, width, constraint) for prompt in fitted]

        tokenizer, vocab_size = self._tokenizer, self._model.vocab_size
        spellings = self._bad_spellings(params.bad_words, tick)
        token_filter = TokenFilter(params, self._eos_ids, spellings, vocab_size)
        calls, words = params.logits_processors, params.force_words
        phrases = PhraseProgress.start(tokenizer, words, tick) if words else None
        make_hook = self._processors.hook_factory(calls) if calls else None
        blank_text = Detokenizer.start(
            tokenizer,
            stops=params.stop,
            skip_special_tokens=params.skip_special_tokens,
            include_stop=params.include_stop_str_in_output,
            content_stops=params.content_stops,
        )
        sampler_config, host_cost = self._sampler_config(params), _host_cost(params, token_filter)
        salt = b"" if params.cache_salt is None else salted(b"", params.cache_salt.encode())
        if adapter:
            salt = salted(salted(b"adapter", salt), adapter.salt)
        short_context = self._model.full_heads.rope.short_context
        requests = []
        for position, (prompt, max_tokens) in enumerate(zip(fitted, lengths, strict=True)):
            tick()
            text = blank_text.after(prompt.token_ids, afresh=constraint is not None)
            if params.use_beam_search:
                # The first call indexes the vocabulary, which must not hold up a step.
                text.stopping_tokens()
            request = PreparedRequest(
                prompt=Prompt(prompt.token_ids, salt, short_context, prompt.images, adapter),
                first_index=position * params.n,
                params=params,
                seed=secrets.randbelow(2**53) if params.seed is None else params.seed,
                max_tokens=max_tokens,
                width=width,
                sampler_config=sampler_config(len(prompt)),
                filter=token_filter.for_prompt(prompt.token_ids),
                detokenizer=text,
                constraint=constraint,
                phrases=phrases,
                make_hook=make_hook,
                check=check,
                host_cost=host_cost,
            )
            requests.append(request)
        return requests

    def _adapter(self, name: str | None) -> Adapter | None:
        if self._adapters is None and name is not None:
            raise RequestError("model", "this worker has no LoRA adapters")
        return self._adapters.find(name) if self._adapters else None

    def _max_tokens(
        self, prompt_length: int, params: SamplingParams, width: int, constraint: Constraint | None
    ) -> int:
        caps = [self._capacity.context - prompt_length, params.max_tokens]
        if isinstance(constraint, CatalogueConstraint) and not _max_tokens_ranks(params):
            caps.append(constraint.most_tokens + 1)
        max_tokens = min(cap for cap in (*caps, self._model.max_new_tokens) if cap is not None)
        if params.force_words and not max_tokens:
            raise RequestError("force_words", "the prompt and max_tokens leave no room to say them")
        if params.use_beam_search and max_tokens:
            return self._fit_beams(prompt_length, width, max_tokens, params.max_tokens is None)
        return max_tokens

    def _bad_spellings(self, words: Iterable[str], tick: Tick) -> Iterator[tuple[int, ...]]:
        for word in words:
            tick()
            yield from self._tokenizer.spellings(word)

    def _answer_check(self, params: SamplingParams) -> AnswerCheck | None:
        if params.structure is None or not (schemas := params.structure.schemas()):
            return None
        with self._checkers_lock:
            if self._is_closed:
                raise EngineStoppedError("it was closed")
            if self._checkers is None:
                from .constraints.checkers import Checkers

                self._checkers = Checkers()
        for schema in schemas:
            self._checkers.admit(schema)
        endings = {}
        if params.include_stop_str_in_output:
            skipped = self._tokenizer.special_ids if params.skip_special_tokens else frozenset()
            shown = self._eos_ids.union(params.stop_token_ids) - skipped
            endings = {token: self._tokenizer.token_text(token) for token in shown}
        return AnswerCheck(params.structure, self._checkers, endings)

    def _fit_prompts(
        self, prompts: Iterable[list[int] | Prompt], params: SamplingParams, tick: Tick
    ) -> list[Prompt]:
        fitted, tokens = [], 0
        for prompt in prompts:
            tick()
            fitted.append(self._fit_prompt(prompt, params))
            if (tokens := tokens + len(fitted[-1])) > MAX_CALL_TOKENS:
                problem = f"the prompts should have at most {MAX_CALL_TOKENS:,} tokens in all"
                raise RequestError("prompt", f"{problem}; send them in several calls")
        return fitted

    def _fit_prompt(self, given: list[int] | Prompt, params: SamplingParams) -> Prompt:
        prompt = Prompt(given) if isinstance(given, list) else given
        field = "messages" if prompt.images else "prompt"
        ids = fitted_ids([prompt.token_ids], params, self._capacity.context, field)
        if not ids:
            raise RequestError(field, "it has no tokens; at least one is needed")
        self._check_ids(field, ids)
        if prompt.images and len(ids) < len(prompt):
            raise RequestError("truncate_prompt_tokens", "cannot shorten a chat that has images")
        for image in prompt.images:
            size, most = image.stop - image.start, self._capacity.longest_chunk
            if image.is_bidirectional and size > most:
                problem = f"an image has {size} tokens, and this worker computes {most} at once"
                raise RequestError(field, problem)
        return Prompt(ids, images=prompt.images)

    def _check(self, params: SamplingParams, width: int) -> None:
        """Refuses what would otherwise reach past the end of a buffer."""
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

    def _sampler_config(self, params: SamplingParams) -> Callable[[int], SamplerConfig]:
        """Makes the sampler's config for a prompt of a given length."""
        defaults: dict[str, Any] = dict(self._model.sampling_defaults)
        if params.use_beam_search:
            defaults = {name: defaults[name] for name in defaults.keys() & {"repetition_penalty"}}
        given = {name: value for name in _FALLBACKS if (value := getattr(params, name)) is not None}
        chosen = _FALLBACKS | defaults | given
        vocab_size, top_k = self._model.vocab_size, int(chosen["top_k"])
        return partial(
            SamplerConfig,
            bias=pack_bias(params.logit_bias),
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


def _host_cost(params: SamplingParams, token_filter: TokenFilter) -> HostCost:
    if (structure := params.structure) is not None:
        is_tangled = structure.kind == "grammar" and structure.may_be_ambiguous
        is_large = len(structure.spec) > _LARGE_STRUCTURE
        return HostCost.UNBOUNDED if is_tangled or is_large else HostCost.BOUNDED
    is_slight = token_filter.is_fixed and not (
        params.force_words
        or params.logits_processors
        or params.content_stops
        or (params.use_beam_search and params.stop)
    )
    return HostCost.SLIGHT if is_slight else HostCost.BOUNDED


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
