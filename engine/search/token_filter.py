"""Which tokens a choice may draw next, and which would end it."""

import functools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from prong.engine.constraints.constraint import Constraint
from prong.engine.request import SamplingParams
from prong.engine.token_mask import TokenMask, mask_of


# Cached so that jobs with the same ids upload one mask between them.
@functools.lru_cache(maxsize=256)
def mask_of_set(ids: frozenset[int], vocab_size: int) -> TokenMask:
    return mask_of(list(ids), vocab_size)


@functools.lru_cache(maxsize=256)
def _mask_without(ids: frozenset[int], vocab_size: int) -> TokenMask:
    return ~mask_of(list(ids), vocab_size)


class TokenFilter:
    def __init__(
        self,
        params: SamplingParams,
        prompt: list[int],
        eos_ids: frozenset[int],
        bad_spellings: Iterable[tuple[int, ...]],
        vocab_size: int,
    ) -> None:
        self.vocab_size = vocab_size
        self.eos_ids = eos_ids
        self.stop_ids = frozenset(params.stop_token_ids)
        self._min_tokens = params.min_tokens
        self.end_ids = self.stop_ids if params.ignore_eos else self.stop_ids | eos_ids
        # EOS ends a choice whose grammar allows nothing more, even under ignore_eos.
        self.finishing_ids = self.end_ids | eos_ids if params.structure else self.end_ids

        self._prompt = prompt
        self._ngram = params.no_repeat_ngram_size
        self._prompt_array = np.array(prompt if self._ngram else [], np.int32)
        self._bad_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for spelling in bad_spellings:
            self._bad_after[spelling[:-1]].append(spelling[-1])
        banned = frozenset(self._bad_after.pop((), ()))
        self._bad_lengths = {len(start) for start in self._bad_after}

        allowed = params.allowed_token_ids
        self._late = self._fixed_mask(allowed, banned)
        self._early = self._fixed_mask(allowed, banned | self.end_ids) if self._min_tokens else None
        self.is_open = not (
            self._late is not None
            or self._early is not None
            or self._ngram
            or self._bad_lengths
            or params.structure
        )

    def _fixed_mask(
        self, allowed: tuple[int, ...] | None, banned: frozenset[int]
    ) -> TokenMask | None:
        if allowed is not None:
            return mask_of(list(set(allowed) - banned), self.vocab_size)
        return _mask_without(banned, self.vocab_size) if banned else None

    def allowed(
        self, output: list[int], constraint: Constraint | None, may_end: bool = True
    ) -> TokenMask | None:
        """None when every token is. Without `may_end`, end ids are ruled out as in min_tokens."""
        early = len(output) < self._min_tokens
        mask = self._early if early else self._late
        masks = [] if mask is None else [mask]
        if not may_end:
            masks.append(_mask_without(self.finishing_ids, self.vocab_size))
        if banned := self._banned_after(output):
            masks.append(~mask_of(banned, self.vocab_size))
        if constraint is not None:
            grammar = constraint.allowed()
            if constraint.is_complete():
                if may_end and not grammar.any():
                    return mask_of_set(self.eos_ids, self.vocab_size)
                grammar = grammar | mask_of_set(self.end_ids, self.vocab_size)
            masks.append(grammar)
        return functools.reduce(np.bitwise_and, masks) if masks else None

    def _banned_after(self, output: list[int]) -> list[int]:
        banned: list[int] = []
        for length in self._bad_lengths:
            banned += self._bad_after.get(tuple(output[-length:]), ())
        if self._ngram and len(self._prompt) + len(output) >= self._ngram:
            history = np.concatenate([self._prompt_array, np.array(output, np.int32)])
            ends = np.arange(self._ngram - 1, len(history))
            for back in range(1, self._ngram):
                ends = ends[history[ends - back] == history[-back]]
                if not len(ends):
                    break
            banned += history[ends].tolist()
        return banned
