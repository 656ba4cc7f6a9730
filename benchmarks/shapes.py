"""The sizes of the models that are timed."""

from dataclasses import dataclass, field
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

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def body_weights(self) -> int:
        """In the layers' matrices."""
        outputs = 2 * self.query_width + 2 * self.key_width + 3 * self.intermediate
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
    "qwen2.5-0.5b": Shape("qwen2", 151936, 24, 896, 4864, 14, 2, 64, tied=True),
    "llama-3.2-3b": Shape(
        "llama", 128256, 28, 3072, 8192, 24, 8, 128, tied=True, context=131072, rope=_LLAMA3_ROPE
    ),
    # For trying the benchmark itself on a CPU.
    "tiny": Shape("qwen3", 40960, 2, 64, 128, 2, 1, 64, tied=True),
}
