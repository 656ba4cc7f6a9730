"""The way that replies leave by: what it can carry, and how often it is worth using."""

from dataclasses import dataclass, field
from typing import Self

from prong.service.tally import Tally

_MOST_INTERVAL_S = 0.1


@dataclass
class Transport:
    """The way out for one event loop's replies. The default is a caller in this process.

    Sending a chunk takes the GIL from the engine. So with many streams open, each one's tokens
    gather between two chunks, to keep all together near `chunks_per_s`.
    """

    # Whether the worker's memory is shared with other callers.
    is_shared: bool = False
    # Whether RunPod's limits on chunks and results apply.
    limited: bool = False
    chunks_per_s: float = 10_000
    streams: Tally = field(default_factory=Tally)

    @classmethod
    def http(cls) -> Self:
        return cls(is_shared=True, chunks_per_s=4000)

    @classmethod
    def queue(cls) -> Self:
        # Each chunk is a whole HTTP request.
        return cls(is_shared=True, limited=True, chunks_per_s=500)

    def interval_s(self) -> float:
        """The time that a stream should now leave between two chunks."""
        return min(self.streams.count / self.chunks_per_s, _MOST_INTERVAL_S)
