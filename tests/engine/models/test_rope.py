import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from prong.engine.models.config.description import read_description
from prong.engine.models.layers.rope import rope_table

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
SCALINGS = {
    "default": None,
    "linear": {"type": "linear", "factor": 3.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "yarn": YARN,
    "yarn_old_key": {"type": "yarn", "factor": 2.0},
    "yarn_betas": YARN | {"beta_fast": 16, "beta_slow": 2},
    "yarn_untruncated": YARN | {"truncate": False},
    "yarn_attention_factor": YARN | {"attention_factor": 0.9},
    "yarn_mscale": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    "yarn_lone_mscale": YARN | {"mscale": 0.5},
    "yarn_short_context": YARN | {"original_max_position_embeddings": 16},
}


@pytest.mark.parametrize("head_dim", [16, 80, 128])
@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_table_matches_transformers(tmp_path, scaling, spelling, head_dim):
    config = {"model_type": "llama", "head_dim": head_dim, "max_position_embeddings": 16384}
    if spelling == "rope_scaling":
        config |= {"rope_theta": 500_000, "rope_scaling": SCALINGS[scaling]}
    else:
        config |= {"rope_parameters": {"rope_theta": 500_000.0, **(SCALINGS[scaling] or {})}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    length = 4096

    table = rope_table(read_description(tmp_path).full_heads, length)

    rotary = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path))
    cos, sin = rotary(torch.zeros(1), torch.arange(length)[None])
    expected = torch.cat([cos[0, :, : head_dim // 2], sin[0, :, : head_dim // 2]], dim=1)
    assert (table.dtype, table.shape) == (torch.float32, (length, head_dim))
    # A scaled frequency may differ in its last bits, an error that grows with the angle.
    angles = torch.outer(torch.arange(length), rotary.inv_freq).repeat(1, 2)
    assert ((table - expected).abs() <= 2e-7 + 1e-6 * angles).all()
    if scaling == "default":
        assert torch.equal(table, expected)
