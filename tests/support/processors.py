"""An operator's logits processors, for the workers under test."""

import time
from pathlib import Path

LISTED = ",".join(f"{__name__}:{name}" for name in ("Slow", "Broken", "Say"))


class Slow:
    """Takes 5 ms a call, and adds a byte to `tally` for each."""

    def __init__(self, tally):
        self._tally = Path(tally)

    def __call__(self, input_ids, scores):
        with self._tally.open("ab") as tally:
            tally.write(b".")
        time.sleep(0.005)
        return scores


class Say:
    """Steers the model through `token_ids`, as far as a grammar lets it."""

    def __init__(self, token_ids):
        self._token_ids = token_ids
        self._prompt_length = None

    def __call__(self, input_ids, scores):
        self._prompt_length = self._prompt_length or input_ids.shape[1]
        position = min(input_ids.shape[1] - self._prompt_length, len(self._token_ids) - 1)
        scores[:, self._token_ids[position]] += 100
        return scores


class Broken:
    def __call__(self, input_ids, scores):
        raise ValueError(f"cannot process {input_ids.tolist()}")
