"""An operator's logits processors, for the workers under test."""

import time
from pathlib import Path

LISTED = ",".join(f"{__name__}:{name}" for name in ("Slow", "Broken"))


class Slow:
    """Takes 5 ms a call, and adds a byte to `tally` for each."""

    def __init__(self, tally):
        self._tally = Path(tally)

    def __call__(self, input_ids, scores):
        with self._tally.open("ab") as tally:
            tally.write(b".")
        time.sleep(0.005)
        return scores


class Broken:
    def __call__(self, input_ids, scores):
        raise ValueError(f"cannot process {input_ids.tolist()}")
