"""The workloads that Prong and its peers are timed on, as job inputs.

Prompts are random token ids and every job ignores EOS, so each system does the same work.
"""

import random
from dataclasses import dataclass, replace
from typing import Any, Self

from prong.engine.request import MAX_CHOICES

Job = dict[str, Any]
Span = tuple[int, int]

_TOKEN_IDS = range(1000, 40000)
_WIDTH_FIELDS = ("n", "best_of")
# How far a seed moves each size.
_JITTER = (0.7, 1.3)


@dataclass(frozen=True)
class Workload:
    jobs: int
    concurrency: int
    prompt_tokens: Span
    output_tokens: Span
    sampling: dict[str, Any]
    stream: bool = False
    seed: int = 0

    @property
    def width(self) -> int:
        return self.sampling.get("n", 1)

    @property
    def uses_beams(self) -> bool:
        return self.sampling.get("use_beam_search", False)

    def inputs(self, attempt: str) -> list[Job]:
        """Every attempt has the same lengths and other token ids, so that none meets a cache."""
        lengths, tokens = random.Random(self.seed), random.Random(attempt)
        return [
            {
                "prompt": tokens.choices(_TOKEN_IDS, k=lengths.randint(*self.prompt_tokens)),
                "stream": self.stream,
                "sampling_params": {
                    **self.sampling,
                    "max_tokens": lengths.randint(*self.output_tokens),
                    "ignore_eos": True,
                },
            }
            for _ in range(self.jobs)
        ]

    def varied(self, seed: int, scale: float) -> Self:
        """Every size times `scale`. A seed but 0 also moves them to sizes nobody tuned for."""
        jitter = random.Random(seed)
        load, prompt, output, width = (
            scale * (jitter.uniform(*_JITTER) if seed else 1) for _ in range(4)
        )
        choices = min(max(_times(self.width, width), 2), MAX_CHOICES)
        widths = {field: choices for field in _WIDTH_FIELDS if field in self.sampling}
        return replace(
            self,
            jobs=_times(self.jobs, load),
            concurrency=_times(self.concurrency, load),
            prompt_tokens=_span_times(self.prompt_tokens, prompt),
            output_tokens=_span_times(self.output_tokens, output),
            sampling=self.sampling | widths,
            seed=seed,
        )


def _times(size: int, factor: float) -> int:
    return max(1, round(size * factor))


def _span_times(span: Span, factor: float) -> Span:
    return _times(span[0], factor), _times(span[1], factor)


_GREEDY = {"temperature": 0}
_CHAT = {"temperature": 0.85, "top_k": 40, "presence_penalty": 1.2}
_NUCLEUS = {"temperature": 0.85, "top_p": 0.95}
_BEAM = {"temperature": 0, "use_beam_search": True}

WORKLOADS = {
    "single": Workload(2, 1, (512, 512), (256, 256), _GREEDY, stream=True),
    "chat": Workload(96, 32, (200, 1500), (100, 400), _CHAT, stream=True),
    "batch": Workload(256, 256, (100, 1024), (100, 512), {"temperature": 0.6}),
    "prefill": Workload(8, 8, (8192, 8192), (1, 1), _GREEDY),
    "n3": Workload(30, 10, (274, 274), (300, 300), {**_CHAT, "n": 3}),
    "fanout": Workload(4, 4, (8192, 8192), (256, 256), {**_NUCLEUS, "n": 64}),
    "beam": Workload(8, 8, (2048, 2048), (64, 64), {**_BEAM, "best_of": 16, "n": 16}),
    "beam_wide": Workload(4, 1, (1024, 1024), (8, 8), {**_BEAM, "best_of": 128, "n": 128}),
}
