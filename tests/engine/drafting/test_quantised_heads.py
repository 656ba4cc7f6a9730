"""An MTP head drafts the same from a quantised checkpoint as from its weights, unpacked."""

from functools import partial

import pytest
import torch

from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.execution import budget
from prong.engine.loading import Loading
from prong.engine.memory_plan import plan_memory
from prong.engine.model_parts import find_parts
from tests.support.checkpoints import FORMATS, quantise_modules
from tests.support.drafters import add_mtp_head, record_drafts
from tests.support.models import FAMILIES, write_tiny_model

SHAPE = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
MATRICES = r"(_proj|in_proj_qkv|in_proj_z)\.weight$"


def quantised(folder, family, name, kept=r"$^"):
    model = add_mtp_head(write_tiny_model(folder / "model", **FAMILIES[family] | SHAPE))
    config, quantise, _ = FORMATS[name]
    return model, quantise_modules(model, config, {kept: None, MATRICES: quantise})


@pytest.mark.parametrize(
    ("family", "name", "kept"),
    [
        ("qwen3_5_moe", "compressed_tensor", r"$^"),
        ("qwen3_5_moe", "nvfp4", r"$^"),
        # The config says nothing of that.
        ("qwen3_5", "w4a16_zeros", "mtp"),
    ],
)
def test_its_drafts_logits(tmp_path, family, name, kept):
    found, expected = (record_drafts(each, {}) for each in quantised(tmp_path, family, name, kept))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_a_head_that_is_larger_than_its_config_says_still_gives_way(tmp_path, monkeypatch):
    model, _ = quantised(tmp_path, "qwen3_5", "w4a16_zeros", "mtp")
    config = EngineConfig(str(model), max_model_len=256, kv_cache_tokens=272, max_num_seqs=1)
    plan = partial(plan_memory, find_parts(config), torch.float32, True)
    low, high = 0, 2**30
    while high - low > 4096:
        try:
            fits = plan(middle := (low + high) // 2).kept.drafter
        except StartupError:
            fits = False
        low, high = (low, middle) if fits else (middle, high)
    monkeypatch.setattr(budget, "usable_bytes", lambda config, device: high)
    with Loading(config) as loading:
        loaded = loading.finish()
    loaded.tokenizer.close()
    assert loaded.drafter is None and loaded.runner.capacity.context == 256
