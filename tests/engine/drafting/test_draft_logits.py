"""Each pass's logits, against a reference that is given the whole text at once."""

import json
import sys
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file

from tests.support.drafters import (
    add_mtp_head,
    drafter_settings,
    record_drafts,
    write_eagle,
    write_noisy_copy,
)
from tests.support.gpu import slow
from tests.support.models import FAMILIES, reference_model, write_tiny_model


def check_drafts(model, settings, reference, overlaps=True):
    for known, draft, found in record_drafts(model, settings, overlaps=overlaps):
        torch.testing.assert_close(found, reference(known, draft), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [slow("model"), slow("eagle3"), slow("mtp")])
def test_the_kernels_draft_as_their_twins_do(tmp_path, gpu, kind):
    model = write_tiny_model(tmp_path / "model", **FAMILIES["qwen3_5"])
    eagle = EAGLES["qwen3"] | {"norm_output": True}
    settings = drafter_settings(kind, model, tmp_path / "drafter", **eagle)
    found, expected = (record_drafts(model, settings, device=each) for each in ("cuda", "cpu"))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("family", "overlaps"), [("llama", False), ("gemma4_unified", True)])
def test_a_smaller_model_is_transformers(tmp_path, family, overlaps):
    model = write_tiny_model(tmp_path / "model", **FAMILIES[family])
    drafter = write_noisy_copy(model, tmp_path / "drafter", noise=0.3)

    def reference(known, draft):
        return reference_model(drafter)(torch.tensor([known + draft[:-1]])).logits[0, -len(draft) :]

    settings = {"speculative_config": {"model": str(drafter)}}
    check_drafts(model, settings, reference, overlaps)


def speculators_head(folder):
    # Its training needs packages that a forward pass does not.
    sys.modules.setdefault("speculators.train.data", MagicMock(BatchType=dict))
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    verifier = {"name_or_path": None, "architectures": []}
    stated = json.loads((folder / "config.json").read_text())
    stated["speculators_config"] = {
        "algorithm": "eagle3", "default_proposal_method": "greedy", "verifier": verifier,
        "proposal_methods": [{"proposal_type": "greedy"}],
    }  # fmt: skip
    config = Eagle3SpeculatorConfig(**stated)
    config.transformer_layer_config._attn_implementation = "eager"
    head = Eagle3DraftModel(config).eval().requires_grad_(False)
    missing, unexpected = head.load_state_dict(load_file(folder / "model.safetensors"), False)
    assert not unexpected and all("verifier" in name for name in missing)
    return head


EAGLES = {
    "plain": {},
    "qwen3": {"layer": {"model_type": "qwen3"}, "norm_before_residual": True, "fc_norm": True},
    "own": {"draft_vocab": 512, "own_embedding": True, "norm_before_fc": True, "norm_output": True},
}


@pytest.mark.parametrize("name", EAGLES)
def test_eagle3_is_the_speculators_packages(tmp_path, name):
    model = write_tiny_model(tmp_path / "model", num_hidden_layers=3)
    folder = write_eagle(model, tmp_path / "head", **EAGLES[name])
    head, seen = speculators_head(folder), []
    head.lm_head.register_forward_hook(lambda *call: seen.append(call[2][0]))

    def reference(known, draft):
        ids = torch.tensor([known + draft])
        states = reference_model(model)(ids[:, :-1], output_hidden_states=True).hidden_states
        following = ids[:, 1:]
        head(torch.cat(states[:3], 2), following, torch.zeros_like(following), ttt_steps=len(draft))
        own = torch.stack(seen[-len(draft) :])[:, len(known) - 2]
        if head.d2t is None:
            return own
        places = torch.arange(len(head.d2t)) + head.d2t
        return torch.full((len(draft), 512), -torch.inf).index_copy(1, places, own)

    settings = {"speculative_config": {"method": "eagle3", "model": str(folder)}}
    check_drafts(model, settings, reference, overlaps=name != "own")


def mtp_layer(weights, config, joined):
    """A Qwen3.5 attention layer, written out. Its norms store their scales less one."""

    def linear(x, name):
        return x @ weights[f"mtp.layers.0.{name}.weight"].T

    def norm(x, name):
        return mtp_norm(weights, config, x, f"layers.0.{name}")

    def turned(heads):
        pairs = int(size * config.rope_parameters["partial_rotary_factor"]) // 2
        speeds = config.rope_parameters["rope_theta"] ** (-torch.arange(pairs) / pairs)
        angles = torch.arange(len(heads))[:, None, None] * speeds
        low, high, rest = heads.tensor_split([pairs, 2 * pairs], 2)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2)

    size, x = config.head_dim, joined @ weights["mtp.fc.weight"].T
    normed = norm(x, "input_layernorm")
    queries, gates = linear(normed, "self_attn.q_proj").unflatten(1, (-1, 2, size)).unbind(2)
    keys, values = (linear(normed, f"self_attn.{n}_proj").unflatten(1, (-1, size)) for n in "kv")
    heads = (
        turned(norm(queries, "self_attn.q_norm")),
        turned(norm(keys, "self_attn.k_norm")),
        values,
    )
    attended = torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(0, 1) for each in heads), is_causal=True, enable_gqa=True
    ).transpose(0, 1)
    x = x + linear((attended * gates.sigmoid()).flatten(1), "self_attn.o_proj")
    normed = norm(x, "post_attention_layernorm")
    gated = torch.nn.functional.silu(linear(normed, "mlp.gate_proj")) * linear(
        normed, "mlp.up_proj"
    )
    return x + linear(gated, "mlp.down_proj")


def mtp_norm(weights, config, x, name):
    return torch.rms_norm(x, x.shape[-1:], 1 + weights[f"mtp.{name}.weight"], config.rms_norm_eps)


def test_mtp_follows_the_published_layout(tmp_path):
    model = add_mtp_head(write_tiny_model(tmp_path, **FAMILIES["qwen3_5"]))
    target, weights = reference_model(model), load_file(model / "model.safetensors")
    config = target.config

    def reference(known, draft):
        features, logits = target.model(torch.tensor([known[:-1]])).last_hidden_state[0], []
        for count in range(len(draft)):
            embedded = target.model.embed_tokens(torch.tensor(known[1:] + draft[:count]))
            parts = (embedded, "pre_fc_norm_embedding"), (features, "pre_fc_norm_hidden")
            joined = torch.cat([mtp_norm(weights, config, *part) for part in parts], 1)
            last = mtp_norm(weights, config, mtp_layer(weights, config, joined)[-1:], "norm")
            features = torch.cat([features, last])
            logits.append(target.lm_head(last))
        return torch.cat(logits)

    check_drafts(model, {}, reference)
