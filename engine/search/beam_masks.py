"""The masks of a beam search's next draws.

Beams at the same point get the same array, which is then uploaded once.
"""

from collections.abc import Iterator

from ..constraints.phrases import PhraseProgress
from ..token_mask import TokenMask, mask_of
from .prepared_request import PreparedRequest
from .sequence_output import SequenceOutput

_Masks = list[TokenMask | None]


class BeamMasks:
    """For each living beam: the tokens that it may draw, those that would finish it, and with
    `force_words` those that would bring it nearer its phrases."""

    def __init__(self, request: PreparedRequest) -> None:
        params = request.params
        self._params, self._filter = params, request.filter
        # One option, ended by each of several ids, must not crowd the others out.
        is_choice = params.structure is not None and params.structure.kind == "choice"
        self.most_endings = 1 if is_choice and not params.stop else request.width
        self.allowed: _Masks = []
        self.endings: _Masks = []
        self.wanted: _Masks | None = None

    def prepare(self, beams: list[tuple[SequenceOutput, PhraseProgress | None]]) -> Iterator[None]:
        """Works out each beam's masks, and yields between beams."""
        token_filter, params = self._filter, self._params
        by_id = token_filter.finishing if token_filter.finishing_ids else None
        self.allowed, self.endings = [None] * len(beams), [by_id] * len(beams)
        self.wanted = [None] * len(beams) if params.force_words else None
        if token_filter.is_open and not (params.stop or params.force_words):
            return
        # By the id of a stop's mask, which is kept beside it so that the id stays its own.
        with_ids: dict[int, tuple[TokenMask, TokenMask]] = {}
        advancing: dict[tuple[PhraseProgress, int], TokenMask | None] = {}
        for at, (output, phrases) in enumerate(beams):
            yield
            tokens, may_end = output.tokens, phrases is None or phrases.complete
            if not (may_end and token_filter.is_open):
                self.allowed[at] = token_filter.allowed(tokens, output.constraint, may_end)
            may_stop = len(tokens) >= params.min_tokens
            if may_stop and (by_text := output.detokenizer.stopping_tokens()) is not None:
                if id(by_text) not in with_ids:
                    with_ids[id(by_text)] = by_text, by_text | token_filter.finishing
                self.endings[at] = with_ids[id(by_text)][1]
            if phrases is not None and self.wanted is not None:
                if (key := (phrases, id(self.endings[at]))) not in advancing:
                    advancing[key] = self._advancing(phrases, self.endings[at])
                self.wanted[at] = advancing[key]

    def _advancing(self, phrases: PhraseProgress, endings: TokenMask | None) -> TokenMask | None:
        if not (tokens := phrases.advancing_tokens()):
            return None
        mask = mask_of(tokens, self._filter.vocab_size)
        return mask if endings is None else mask & ~endings
