"""The config.json fields of well-known models that bear on which kernels they need."""

from benchmarks.quantised import quantization_config
from tests.engine.models.published import PUBLISHED
from tests.support.checkpoints import MXFP4, modelopt

_FIELDS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings", "tie_word_embeddings",
)  # fmt: skip
_DENSE = {
    "qwen3-8b": ("qwen3", 151_936, 4096, 12_288, 32, 8, 128, 40_960, False),
    "qwen3-0.6b": ("qwen3", 151_936, 1024, 3072, 16, 8, 128, 40_960, True),
    "qwen3-4b": ("qwen3", 151_936, 2560, 9728, 32, 8, 128, 40_960, True),
    "qwen3-32b": ("qwen3", 151_936, 5120, 25_600, 64, 8, 128, 40_960, False),
    "qwen2.5-0.5b": ("qwen2", 151_936, 896, 4864, 14, 2, 64, 32_768, True),
    "qwen2.5-7b": ("qwen2", 152_064, 3584, 18_944, 28, 4, 128, 32_768, False),
    "llama-3.2-1b": ("llama", 128_256, 2048, 8192, 32, 8, 64, 131_072, True),
    "llama-3.2-3b": ("llama", 128_256, 3072, 8192, 24, 8, 128, 131_072, True),
    "mistral-7b": ("mistral", 32_000, 4096, 14_336, 32, 8, 128, 32_768, False),
    "gemma-2-9b": ("gemma2", 256_000, 3584, 14_336, 16, 8, 256, 8192, True),
    "gemma-2-27b": ("gemma2", 256_000, 4608, 36_864, 32, 16, 128, 8192, True),
    "granite-3.3-8b": ("granite", 49_159, 4096, 12_800, 32, 8, 128, 131_072, True),
    "granite-4.0-350m": ("granite", 100_352, 1024, 2048, 16, 4, 64, 32_768, True),
    "smollm2-135m": ("llama", 49_152, 576, 1536, 9, 3, 64, 8192, True),
    "smollm2-1.7b": ("llama", 49_152, 2048, 8192, 32, 32, 64, 8192, True),
}
SHAPES = PUBLISHED | {name: dict(zip(_FIELDS, each, strict=True)) for name, each in _DENSE.items()}
_QWEN3_5 = {"num_attention_heads": 24, "linear_num_value_heads": 48, "intermediate_size": 17_408}
SHAPES |= {
    "qwen3.5-27b": {"model_type": "qwen3_5_text", "hidden_size": 5120, **_QWEN3_5},
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text"},
    "qwen3-next-80b-a3b": {"model_type": "qwen3_next"},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "head_dim": 128},
    "mixtral-8x7b": {"model_type": "mixtral"},
    "gpt-oss-120b": {"model_type": "gpt_oss", "quantization_config": MXFP4},
    # These run in transformers' code.
    "gpt2": {"model_type": "gpt2"},
    "olmo-2-7b": {"model_type": "olmo2"},
}
SHAPES |= {
    f"{name}-{form}": SHAPES[name] | {"quantization_config": quantization_config(form)}
    for name in ("qwen3-8b", "qwen3-32b", "qwen3.5-27b", "qwen3.5-35b-a3b", "qwen3-30b-a3b")
    for form in ("int4", "fp8")
}
_MIXED = {"*_attn.*": {"quant_algo": "FP8"}} | {
    name: {"quant_algo": "W4A16_NVFP4"} for name in ("*.mlp.*", "lm_head")
}
_NVIDIA = {
    **dict.fromkeys(("qwen3-8b", "qwen3-32b", "qwen3-30b-a3b"), modelopt("NVFP4")),
    **dict.fromkeys(
        ("qwen3.5-27b", "qwen3.5-35b-a3b"), modelopt("MIXED_PRECISION", quantized_layers=_MIXED)
    ),
    "gemma-4-31B": modelopt("NVFP4", "lm_head", "*.self_attn*"),
    "gemma-4-26B-A4B": modelopt("NVFP4", "lm_head", "*.self_attn*", "*.mlp*"),
}
SHAPES |= {
    f"{name}-nvfp4": SHAPES[name] | {"quantization_config": each} for name, each in _NVIDIA.items()
}
