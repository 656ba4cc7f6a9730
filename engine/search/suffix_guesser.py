"""Drafts by repetition: what followed the latest tokens when they last appeared."""

from array import array

from ..scheduling.draft_policy import Acceptance

# A longer match earns a longer draft.
_MATCH_LENGTHS = (1, 2, 4, 8, 16)
_LONGEST_PAUSE = 64
# A search that finds nothing has read the whole history: it sits out a step for so many tokens.
_SEARCHED_A_STEP = 16384


class SuffixGuesser:
    """One sequence's n-gram drafts, over its prompt and output. It pauses while drafts fail."""

    def __init__(self, prompt: list[int]) -> None:
        self._prompt = prompt
        # The prompt and the output, a character a token, which Python searches at the speed of C.
        self._history = ""
        # Steps to sit out now, and after the next draft of which nothing is accepted.
        self._pause, self._next_pause = 0, 1
        self._boost, self._acceptance = 0, Acceptance(memory=32)

    def propose(
        self, output_ids: list[int], assumed: list[int], unseen: int, most: int, to_beat: float
    ) -> list[int]:
        if self._pause:
            self._pause -= 1
            return []
        history = self._history or _as_text(self._prompt)
        self._history = history + _as_text(output_ids[len(history) - len(self._prompt) :])
        history = self._history + _as_text(assumed) if assumed else self._history

        # `end` is where the last `matched` tokens ended the time before. More end there or earlier.
        matched, end = 0, len(history) - 1
        for length in _MATCH_LENGTHS:
            if (start := history.rfind(history[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        if not matched:
            self._pause = len(history) // _SEARCHED_A_STEP
            return []
        length = min(most, matched + self._boost)
        if self._acceptance.tokens_a_step(length, matched / (matched + 2)) <= to_beat:
            return []
        count = unseen + length
        following = [*map(ord, history[end : end + count])]
        # A match that runs into the end of the history is a loop, which goes on.
        return (following * -(-count // len(following)))[unseen:count]

    def learn(self, proposed: int, accepted: int) -> None:
        self._acceptance.learn(proposed, accepted)
        self._boost = accepted if accepted == proposed else 0
        if accepted:
            self._next_pause = max(1, self._next_pause // 2)
        else:
            self._pause = self._next_pause - 1
            self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)


def _as_text(tokens: list[int]) -> str:
    return array("i", tokens).tobytes().decode("utf-32-le", "surrogatepass")
