"""The sizes of the models that are timed."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Shape:
    family: str
    vocab: int
    layers: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int
    tied: bool
    context: int = 32768
    rope: dict[str, Any] = field(
        default_factory=lambda: {"rope_type": "default", "rope_theta": 1e6}
    )
    # With experts, `intermediate` is the width of each, and a token goes through `chosen` of them.
    experts: int = 0
    chosen: int = 1
    # Of each weight in the layers: 8 is FP8.
    bits: int = 16

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def body_weights(self) -> int:
        """In the layers' matrices that one token goes through."""
        feed_forward = self.experts + 3 * self.intermediate * self.chosen
        outputs = 2 * self.query_width + 2 * self.key_width + feed_forward
        return self.layers * self.hidden * outputs

    @property
    def head_weights(self) -> int:
        return self.vocab * self.hidden


_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

SHAPES = {
    "qwen3-8b": Shape("qwen3", 151936, 36, 4096, 12288, 32, 8, 128, tied=False),
    "qwen3-30b-a3b": Shape(
        "qwen3_moe", 151936, 48, 2048, 768, 32, 4, 128, tied=False, experts=128, chosen=8
    ),
    "qwen2.5-0.5b": Shape("qwen2", 151936, 24, 896, 4864, 14, 2, 64, tied=True),
    "llama-3.2-3b": Shape(
        "llama", 128256, 28, 3072, 8192, 24, 8, 128, tied=True, context=131072, rope=_LLAMA3_ROPE
    ),
    # For trying the benchmark itself on a CPU.
    "tiny": Shape("qwen3", 40960, 2, 64, 128, 2, 1, 64, tied=True),
}
SHAPES["qwen3-8b-fp8"] = replace(SHAPES["qwen3-8b"], bits=8)
SHAPES["qwen3-8b-int4"] = replace(SHAPES["qwen3-8b"], bits=4)
