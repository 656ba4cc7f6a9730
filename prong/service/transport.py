"""The way that replies leave by: what it can carry, and how often it is worth using."""

import math
from dataclasses import dataclass, field
from typing import Self

from prong.service.tally import Tally

_LEAST_REST_S, _MOST_REST_S = 0.004, 0.1


@dataclass
class Transport:
    """The way out for one event loop's replies. The default is a caller in this process.

    Sending a chunk takes the GIL from the engine. So with many streams open, each rests between
    two chunks, while its tokens gather, to keep all together near `chunks_per_s`.
    """

    # Whether the worker's memory is shared with other callers.
    is_shared: bool = False
    # Whether RunPod's limits on chunks and results apply.
    limited: bool = False
    chunks_per_s: float = math.inf
    streams: Tally = field(default_factory=Tally)

    @classmethod
    def http(cls) -> Self:
        return cls(is_shared=True, chunks_per_s=4000)

    @classmethod
    def queue(cls) -> Self:
        # Each chunk is a whole HTTP request.
        return cls(is_shared=True, limited=True, chunks_per_s=500)

    def rest_s(self, sending_s: float) -> float:
        """How long a stream should wait, after a chunk that took `sending_s` to send."""
        rest_s = min(self.streams.count / self.chunks_per_s, _MOST_REST_S) - sending_s
        return rest_s if rest_s > _LEAST_REST_S else 0.0
