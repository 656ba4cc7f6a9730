"""The tokens that would finish a beam, and those that would bring it nearer its phrases.

Beams at the same point get the same array, which is then uploaded once.
"""

from prong.engine.constraints.phrases import PhraseProgress
from prong.engine.search.request import Request
from prong.engine.search.token_filter import mask_of_set
from prong.engine.search.transcript import Transcript
from prong.engine.token_mask import TokenMask, mask_of


class BeamMasks:
    def __init__(self, request: Request) -> None:
        params, ids = request.params, request.filter
        self._params, self._vocab_size = params, ids.vocab_size
        self._by_id = mask_of_set(ids.finishing_ids, ids.vocab_size) if ids.finishing_ids else None
        # Keyed by the ids of masks that live as long as the request.
        self._endings: dict[int, TokenMask] = {}
        self._advancing: dict[tuple[PhraseProgress, int], TokenMask] = {}
        # One option, ended by each of several ids, must not crowd the others out.
        is_choice = params.structure is not None and params.structure.kind == "choice"
        self.most_endings = 1 if is_choice and not params.stop else request.width

    def endings(self, transcripts: list[Transcript]) -> list[TokenMask | None]:
        if not self._params.stop or len(transcripts[0].tokens) < self._params.min_tokens:
            return [self._by_id] * len(transcripts)
        return [self._with_ids(each.decoder.stopping_tokens()) for each in transcripts]

    def _with_ids(self, by_text: TokenMask | None) -> TokenMask | None:
        if by_text is None:
            return self._by_id
        if id(by_text) not in self._endings:
            self._endings[id(by_text)] = by_text if self._by_id is None else by_text | self._by_id
        return self._endings[id(by_text)]

    def advancing(self, phrases: PhraseProgress, endings: TokenMask | None) -> TokenMask | None:
        if not (tokens := phrases.advancing_tokens()):
            return None
        key = (phrases, id(endings))
        if key not in self._advancing:
            mask = mask_of(tokens, self._vocab_size)
            self._advancing[key] = mask if endings is None else mask & ~endings
        return self._advancing[key]
