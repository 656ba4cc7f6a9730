"""Which tokens a choice may draw next, and which would end it."""

import copy
import functools
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from ..constraints.constraint import Constraint
from ..constraints.cpu_clock import thread_time
from ..errors import RequestError
from ..request import SamplingParams
from ..token_mask import TokenMask, holds, mask_of, shared
from .bans import BadWords, ngram_ends

# A draft is cut where its masks have taken this long.
_DRAFT_MASKS_S = 0.001


@functools.lru_cache(16)
def _eos_mask(ids: frozenset[int], vocab_size: int) -> TokenMask:
    return shared(mask_of(list(ids), vocab_size))


class TokenFilter:
    """A call's rules for tokens. It is made once, and `for_prompt` gives each prompt its own."""

    def __init__(
        self,
        params: SamplingParams,
        eos_ids: frozenset[int],
        bad_spellings: Iterable[tuple[int, ...]],
        vocab_size: int,
    ) -> None:
        self.vocab_size = vocab_size
        self.eos_ids = eos_ids
        self.stop_ids = frozenset(params.stop_token_ids)
        self._min_tokens = params.min_tokens
        end_ids = self.stop_ids if params.ignore_eos else self.stop_ids | eos_ids
        # EOS ends a choice whose grammar allows nothing more, even under ignore_eos.
        self.finishing_ids = end_ids | eos_ids if params.structure else end_ids
        if params.structure:
            self._eos, self._ends = self._mask(eos_ids), self._mask(end_ids)
        if params.use_beam_search:
            self.finishing = self._mask(self.finishing_ids)
            self._not_finishing = shared(~self.finishing)

        self._ngram = params.no_repeat_ngram_size
        self._prompt = np.empty(0, np.int32)
        self._bad_words = BadWords(bad_spellings)
        self._bans = bool(self._ngram or self._bad_words.has_longer)
        allowed, banned = params.allowed_token_ids, self._bad_words.single_tokens
        self._late = self._fixed_mask(allowed, banned)
        self._early = self._fixed_mask(allowed, banned | end_ids) if self._min_tokens else None
        # Whether a mask depends on no token before it, and whether there is no mask at all.
        self.is_fixed = not (self._bans or params.structure)
        self.is_open = self.is_fixed and self._late is None and self._early is None

    def for_prompt(self, prompt: list[int]) -> "TokenFilter":
        if not self._ngram:
            return self
        own = copy.copy(self)
        own._prompt = np.array(prompt, np.int32)
        return own

    def _mask(self, ids: frozenset[int]) -> TokenMask:
        if ids <= self.eos_ids:
            return _eos_mask(ids, self.vocab_size)
        return shared(mask_of(list(ids), self.vocab_size))

    def _fixed_mask(
        self, allowed: tuple[int, ...] | None, banned: frozenset[int]
    ) -> TokenMask | None:
        if allowed is not None:
            return self._mask(frozenset(allowed) - banned)
        return shared(~mask_of(list(banned), self.vocab_size)) if banned else None

    def fixed_mask(self, outputs: int) -> TokenMask | None:
        """The part of a draw's mask that depends only on how many tokens came before."""
        return self._early if outputs < self._min_tokens else self._late

    def allowed(
        self, output_ids: list[int], constraint: Constraint | None, may_end: bool = True
    ) -> TokenMask | None:
        """The next draw's mask; None allows all. Without `may_end`, end ids are ruled out."""
        mask = self.fixed_mask(len(output_ids))
        masks = [] if mask is None else [mask]
        if not may_end:
            masks.append(self._not_finishing)
        if self._bans and (banned := self._banned_after(output_ids)):
            masks.append(~mask_of(banned, self.vocab_size))
        if constraint is not None:
            grammar = constraint.allowed()
            if constraint.is_complete():
                if may_end and not grammar.any():
                    return self._eos
                grammar = grammar | self._ends
            masks.append(grammar)
        return functools.reduce(np.bitwise_and, masks) if masks else None

    def along(
        self,
        output_ids: list[int],
        draft: list[int],
        mask: TokenMask | None,
        constraint: Constraint | None,
    ) -> list[TokenMask | None]:
        """The masks after `mask`: one after each token of a draft, while that can be right."""
        masks: list[TokenMask | None] = []
        constraint, deadline = constraint and constraint.trial(), thread_time() + _DRAFT_MASKS_S
        # A grammar may fail where the answer will never go.
        with suppress(RequestError):
            for count, token in enumerate(draft, 1):
                if token in self.finishing_ids or not (mask is None or holds(mask, token)):
                    break
                if constraint is not None:
                    constraint.advance(token)
                masks.append(mask := self.allowed(output_ids + draft[:count], constraint))
                if thread_time() > deadline:
                    break
        return masks

    def _banned_after(self, output_ids: list[int]) -> list[int]:
        banned = self._bad_words.ends_after(output_ids) if self._bad_words.has_longer else []
        if self._ngram and len(self._prompt) + len(output_ids) >= self._ngram:
            history = np.concatenate([self._prompt, np.array(output_ids, np.int32)])
            banned += ngram_ends(history, self._ngram)
        return banned
