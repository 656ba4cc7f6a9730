"""The table of families that run on Prong's kernels. Each has a file, or shares its kin's."""

from . import gemma, gemma2, gpt_oss, granite, llama, mistral, phi, qwen, qwen3_5, qwen_vl

_FILES = (llama, mistral, qwen, qwen3_5, qwen_vl, phi, gemma2, gemma, gpt_oss, granite)

FAMILIES = {family.model_type: family for file in _FILES for family in file.FAMILIES}
# By the `model_type` of a multimodal checkpoint, the family of its text model.
CONTAINERS = {name: family for family in FAMILIES.values() for name in family.containers}
