"""Drafts by repetition: what followed the latest tokens when they last appeared."""

from array import array

_WIDTH = array("i").itemsize
# Longest first. A longer match earns a longer draft.
_MATCH_LENGTHS = (16, 8, 4, 2, 1)
_LONGEST_PAUSE = 64


class SuffixDrafter:
    """One sequence's n-gram drafter, over its prompt and output. It pauses while drafts fail."""

    def __init__(self, prompt: list[int]) -> None:
        self._prompt = prompt
        # The prompt and the output as bytes, which Python searches at the speed of C.
        self._history = bytearray()
        # Steps to sit out now, and after the next draft of which nothing is accepted.
        self._pause, self._next_pause = 0, 1
        self._boost = 0

    def propose(self, output_ids: list[int], unseen: int, most: int) -> list[int]:
        if self._pause:
            self._pause -= 1
            return []
        history = self._history
        if not history:
            history += array("i", self._prompt)
        history += array("i", output_ids[len(history) // _WIDTH - len(self._prompt) :])

        matched, follows = 0, 0
        for length in reversed(_MATCH_LENGTHS):
            if (end := self._last_occurrence(length)) < 0:
                break
            matched, follows = length, end
        if not matched:
            return []
        count = unseen + min(most, matched + self._boost)
        following = array("i", history[follows : follows + count * _WIDTH]).tolist()
        # A match that runs into the end of the history is a loop, which goes on.
        return (following * -(-count // len(following)))[unseen:count]

    def _last_occurrence(self, length: int) -> int:
        """Where the last `length` tokens ended the time before, in bytes; -1 if they never did."""
        history = self._history
        suffix, limit = history[-length * _WIDTH :], len(history) - _WIDTH
        while (start := history.rfind(suffix, 0, limit)) >= 0:
            if start % _WIDTH == 0:
                return start + len(suffix)
            limit = start + len(suffix) - 1
        return -1

    def learn(self, proposed: int, accepted: int) -> None:
        self._boost = accepted if accepted == proposed else 0
        if accepted:
            self._next_pause = max(1, self._next_pause // 2)
        else:
            self._pause = self._next_pause - 1
            self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
