"""The model shapes whose kernels the image holds.

Kernels take widths at run time, so a shape stands for every model that is near it. Each is a
config.json, of which a family's defaults are the rest.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prong.engine.checkpoint.json_fields import JsonFields
from prong.engine.config import EngineConfig
from prong.engine.drafting.eagle_config import EagleConfig
from prong.engine.drafting.files import MOST_DRAFTED, DraftLength, FoundDrafter, mtp_layer
from prong.engine.model_parts import ModelParts
from prong.engine.models.config.description import ModelDescription, parse_description

Config = dict[str, Any]

_HIDDEN_SIZES = (576, 896, 1024, 1536, 2048, 3072, 4096, 5120, 8192)
_FLOAT16: Config = {"dtype": "float16"}
_FP8: Config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_INT4: Config = {"quantization_config": {"quant_method": "awq", "group_size": 128}}
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn"]}}
_GEMMA4 = {"model_type": "gemma4_text", "final_logit_softcapping": 30.0}
_GEMMA4 |= {"use_bidirectional_attention": "vision"}


def _modelopt(fp8: str, nvfp4: str) -> Config:
    """FP8 and NVFP4, each for the modules that its globs name."""
    layers = {name: {"quant_algo": "FP8"} for name in fp8.split()}
    layers |= {name: {"quant_algo": "NVFP4"} for name in nvfp4.split()}
    return {"quantization_config": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}


_NVFP4 = _modelopt("", "layers")
_NVFP4_MLPS = _modelopt("", "mlp")
_NVFP4_EXPERTS = _modelopt("", "experts")
# As NVIDIA publishes Qwen3.6.
_MIXED = _modelopt("self_attn linear_attn", "mlp lm_head")


def dense(hidden_size: int, head_dim: int = 128) -> Config:
    heads = hidden_size // head_dim
    return {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": hidden_size,
        "intermediate_size": 3 * hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": 1 if heads % 4 else heads // 4,
        "head_dim": head_dim,
    }


def _sparse(family: str, hidden_size: int, experts: int, chosen: int, width: int) -> Config:
    """A mixture's config, in every family's spelling. Each ignores the others'."""
    return {
        "model_type": family,
        "hidden_size": hidden_size,
        **dict.fromkeys(("num_experts", "num_local_experts"), experts),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), chosen),
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), width),
    }


def _configs() -> Iterator[Config]:
    for shape in itertools.product(_HIDDEN_SIZES, (64, 128)):
        yield from (dense(*shape), dense(*shape) | _FLOAT16)
    # Most 4-bit checkpoints from AutoAWQ and AutoGPTQ are in float16.
    for hidden_size, form in itertools.product(_HIDDEN_SIZES[4:], (_FP8, _INT4, _INT4 | _FLOAT16)):
        yield dense(hidden_size) | form
    broad = {"intermediate_size": 25_600, "num_attention_heads": 64, "num_key_value_heads": 8}
    yield from (dense(4096) | _NVFP4, dense(5120) | broad | _NVFP4)
    # A vocabulary with a few added tokens has rows that are not aligned.
    yield from (dense(4096) | {"vocab_size": size} for size in (32_001, 49_159))

    yield from ({"model_type": "gemma2", "head_dim": size} for size in (128, 256))
    yield {"model_type": "gemma3_text", "hidden_size": 1152}
    yield {"model_type": "gemma3_text", "hidden_size": 5376, "head_dim": 128}
    yield _GEMMA4 | {"hidden_size": 2560}
    yield {"model_type": "phi3"}
    yield {"model_type": "phi3", "num_attention_heads": 24, "partial_rotary_factor": 0.75}
    yield {"model_type": "qwen3_5_text"}
    # Their very wide projections take tiles of which more fit a multiprocessor.
    wide = {"hidden_size": 5120, "num_attention_heads": 24, "linear_num_value_heads": 48}
    yield from ({"model_type": "qwen3_5_text"} | wide | form for form in ({}, _FP8, _INT4))
    yield {"model_type": "qwen3_5_text", "intermediate_size": 17_408} | wide | _MIXED
    large = _GEMMA4 | {"hidden_size": 5376, "num_attention_heads": 32, "num_key_value_heads": 16}
    yield from (large, large | _NVFP4_MLPS | {"intermediate_size": 21_504})

    qwen3 = _sparse("qwen3_moe", 2048, 128, 8, 768) | {"head_dim": 128}
    qwen3_5 = _sparse("qwen3_5_moe_text", 2048, 256, 8, 512)
    yield from (shape | form for shape in (qwen3, qwen3_5) for form in ({}, _FP8, _INT4))
    yield from (qwen3 | _NVFP4, qwen3_5 | _MIXED)
    yield _sparse("qwen3_5_moe_text", 3072, 256, 8, 1024)
    yield _sparse("qwen3_next", 2048, 512, 10, 512)
    gemma4 = _sparse("gemma4_text", 2816, 128, 8, 704) | {"enable_moe_block": True}
    yield from (gemma4, gemma4 | _NVFP4_EXPERTS)
    yield {"model_type": "mixtral"}
    for experts in (32, 128):
        yield {"model_type": "gpt_oss", "num_local_experts": experts} | _MXFP4


def described(config: Config) -> ModelDescription:
    # Enough layers for each kind that a family has.
    values = {"num_hidden_layers": 6, "dtype": "bfloat16"} | config
    return parse_description(JsonFields(Path(__file__, "config.json"), values), EngineConfig(""))


def _usual_drafter(model: ModelDescription) -> FoundDrafter | None:
    """A hybrid's MTP head, or an EAGLE-3 head for a model of a size that has them."""
    config, length = EngineConfig(""), DraftLength(MOST_DRAFTED, True)
    if model.recurrent:
        return FoundDrafter("mtp", config, mtp_layer(model), length)
    if model.hidden_size < 2048 or model.checkpoint_dtype == "float16":
        return None
    layer = dense(model.hidden_size, 64 if model.hidden_size % 128 else 128)
    eagle = EagleConfig((1, 2, 3), 32_000, False, False, True, False)
    return FoundDrafter(
        "eagle3", config, described(layer | {"vocab_size": model.vocab_size}), length, eagle
    )


def common_parts() -> list[ModelParts]:
    models = map(described, _configs())
    return [ModelParts(EngineConfig(""), each, drafter=_usual_drafter(each)) for each in models]


def is_often_adapted(model: ModelDescription) -> bool:
    """LoRA doubles a format's matmuls, so the default build has it only for the usual one."""
    return model.checkpoint_dtype == "bfloat16" and not model.quantisation.rules
