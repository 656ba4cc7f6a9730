"""Gemma 2."""

from dataclasses import replace

from ..family import Family
from . import gemma

_DEFAULTS = gemma.DEFAULTS | {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_FIXED = {"sliding_window_pattern": 2}
_TRAITS = replace(gemma.TRAITS, norm_offset=1.0, capped_scores=True)

FAMILIES = [Family("gemma2", ("Gemma2ForCausalLM",), _DEFAULTS, _TRAITS, lambda config: _FIXED)]
