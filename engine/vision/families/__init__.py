"""The table of vision families, by the `model_type` of a whole checkpoint."""

from ..family import VisionFamily
from .gemma import Gemma3, Gemma4, Gemma4Unified
from .idefics import Idefics3, SmolVlm
from .mistral import Mistral3
from .qwen import Qwen3, Qwen25, Qwen35

FAMILIES: dict[str, type[VisionFamily]] = {
    "qwen2_5_vl": Qwen25,
    "qwen3_vl": Qwen3,
    "qwen3_vl_moe": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "mistral3": Mistral3,
    "idefics3": Idefics3,
    "smolvlm": SmolVlm,
}
