"""The sizes of the models that are timed."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

RECURRENT_HEAD_SIZE = 128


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
    # Of the layers' weights.
    form: Literal["plain", "fp8", "int4", "nvfp4"] = "plain"
    # In a hybrid, three layers in four are Gated DeltaNet, with this many key and value heads.
    recurrent_heads: tuple[int, int] | None = None

    @property
    def bits(self) -> float:
        """Of each weight in the layers."""
        return {"plain": 16, "fp8": 8, "int4": 4, "nvfp4": 4.5}[self.form]

    @property
    def attention_layers(self) -> int:
        return self.layers // 4 if self.recurrent_heads else self.layers

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent states, in float32."""
        _, heads = self.recurrent_heads or (0, 0)
        return 4 * (self.layers - self.attention_layers) * heads * RECURRENT_HEAD_SIZE**2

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
        # A hybrid's queries each have a gate.
        attention = (3 if self.recurrent_heads else 2) * self.query_width + 2 * self.key_width
        keys, values = self.recurrent_heads or (0, 0)
        recurrent = (2 * keys + 3 * values) * RECURRENT_HEAD_SIZE + 2 * values
        mixing = self.attention_layers * attention
        mixing += (self.layers - self.attention_layers) * recurrent
        return self.hidden * (mixing + self.layers * feed_forward)

    @property
    def head_weights(self) -> int:
        return self.vocab * self.hidden

    @property
    def file_bytes(self) -> int:
        """Of its checkpoint, roughly."""
        idle_experts = max(self.experts - self.chosen, 0)
        body = self.body_weights + self.layers * 3 * self.hidden * self.intermediate * idle_experts
        return int(body * self.bits / 8) + 2 * self.head_weights * (1 if self.tied else 2)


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
    "qwen3.5-9b": Shape(
        "qwen3_5_text", 248320, 32, 4096, 12288, 16, 4, 256, tied=False, recurrent_heads=(16, 32)
    ),
    "qwen2.5-0.5b": Shape("qwen2", 151936, 24, 896, 4864, 14, 2, 64, tied=True),
    "llama-3.2-3b": Shape(
        "llama", 128256, 28, 3072, 8192, 24, 8, 128, tied=True, context=131072, rope=_LLAMA3_ROPE
    ),
    # For trying the benchmark itself on a CPU.
    "tiny": Shape("qwen3", 40960, 2, 64, 128, 2, 1, 64, tied=True),
}
SHAPES["qwen3-8b-fp8"] = replace(SHAPES["qwen3-8b"], form="fp8")
SHAPES["qwen3-8b-int4"] = replace(SHAPES["qwen3-8b"], form="int4")
SHAPES["qwen3-8b-nvfp4"] = replace(SHAPES["qwen3-8b"], form="nvfp4")
