"""The best finished beams, and whether a running one could still displace any."""

import bisect
from typing import NamedTuple

from .prepared_request import PreparedRequest
from .sequence_output import SequenceOutput


class Finished(NamedTuple):
    """A beam that has ended, and its score after the length penalty."""

    score: float
    text: str
    output: SequenceOutput


class BeamResults:
    """The best finished beams, up to the width: what transformers calls beam hypotheses."""

    def __init__(self, request: PreparedRequest) -> None:
        self._request = request
        # Best first, and no two with the same text.
        self.ranked: list[Finished] = []
        self._by_text: dict[str, Finished] = {}

    def offer(self, output: SequenceOutput, total: float) -> None:
        finished = Finished(output.score(total), output.text, output)
        if (rival := self._by_text.get(finished.text)) is not None:
            if rival.score >= finished.score:
                return
            self.ranked.remove(rival)
        self._by_text[finished.text] = finished
        bisect.insort(self.ranked, finished, key=lambda each: -each.score)
        if len(self.ranked) > self._request.width:
            del self._by_text[self.ranked.pop().text]

    def is_settled(self, best_total: float, length: int) -> bool:
        """transformers' rule for stopping, given the best running beam's total and length."""
        params = self._request.params
        if len(self.ranked) < self._request.width:
            return False
        if params.early_stopping is True:
            return True
        if params.early_stopping == "never" and params.length_penalty > 0:
            length = self._request.max_tokens
        return bool(best_total / length**params.length_penalty <= self.ranked[-1].score)
