"""Tiny drafters for a tiny model, and a record of what they draft."""

import json
import random
import shutil
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from prong.engine.drafting.stage import PendingDrafts
from tests.support.models import write_tiny_model
from tests.support.rig import Rig

_JOB = {"max_tokens": 22, "ignore_eos": True, "seed": 3, "temperature": 3.0}
_JOB |= {"allowed_token_ids": (7, 8)}


def _random(shapes, seed, norms_at=1.0):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = norms_at + 0.2 * noise if len(shape) == 1 else noise / shape[-1] ** 0.5
    return tensors


def _text_config(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config") or config


def _tensor(folder, ending):
    tensors = load_file(folder / "model.safetensors")
    return next((tensor for name, tensor in tensors.items() if name.endswith(ending)), None)


def write_noisy_copy(model, folder, noise=0.05):
    """A drafter that is often right: the model itself, with its weights a little off."""
    shutil.copytree(model, folder)
    generator, tensors = torch.Generator().manual_seed(0), load_file(folder / "model.safetensors")
    for tensor in (each for each in tensors.values() if each.dim() > 1):
        tensor += noise * tensor.std() * torch.randn(tensor.shape, generator=generator)
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_eagle(model, folder, *, layer=None, draft_vocab=256, own_embedding=False, **flags):
    """A random head, as the speculators package saves one. `layer` changes its layer's config."""
    text = _text_config(model)
    width, vocab = text["hidden_size"], text["vocab_size"]
    layer = {
        "model_type": "llama", "hidden_size": width, "vocab_size": vocab, "num_hidden_layers": 1,
        "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 64, "rms_norm_eps": 1e-5, "max_position_embeddings": 2048,
    } | (layer or {})  # fmt: skip
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer,
        "draft_vocab_size": draft_vocab,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        **flags,
    }
    hidden, size, inner = layer["hidden_size"], layer["head_dim"], layer["intermediate_size"]
    queries, keys = (size * layer[f"num_{name}_heads"] for name in ("attention", "key_value"))
    shapes = {
        "self_attn.q_proj": (queries, 2 * hidden), "self_attn.k_proj": (keys, 2 * hidden),
        "self_attn.v_proj": (keys, 2 * hidden), "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner), "input_layernorm": (hidden,), "hidden_norm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }  # fmt: skip
    if layer["model_type"] == "qwen3":
        shapes |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"fc": (hidden, 3 * width), "norm": (hidden,), "lm_head": (draft_vocab, hidden)}
    shapes |= {"embed_tokens": (vocab, hidden)}
    if flags.get("norm_before_fc"):
        shapes["input_norm"] = (3 * width,)
    if flags.get("fc_norm"):
        shapes |= {f"fc_norm.{index}": (width,) for index in range(3)}
    tensors = _random({f"{name}.weight": shape for name, shape in shapes.items()}, seed=1)
    if not own_embedding:
        tensors["embed_tokens.weight"] = _tensor(model, "embed_tokens.weight")
    if draft_vocab < vocab:
        # The lowest ids, which tests allow alone, and then every other one.
        ids = torch.cat(
            [torch.arange(16), 16 + torch.arange(draft_vocab - 16) * (vocab // draft_vocab)]
        )
        tensors["d2t"] = ids - torch.arange(draft_vocab)
        tensors["t2d"] = torch.zeros(vocab, dtype=torch.bool).index_fill(0, ids, True)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def add_mtp_head(model):
    """Gives a hybrid a random head, whose layer is stored as its own attention layer is."""
    config = json.loads((model / "config.json").read_text())
    text, tensors = config.get("text_config") or config, load_file(model / "model.safetensors")
    hidden, marker = text["hidden_size"], f"layers.{text['layer_types'].index('full_attention')}."
    shapes = {
        f"mtp.layers.0.{name.partition(marker)[2]}": tensor.shape
        for name, tensor in tensors.items()
        if marker in name and "visual" not in name
    }
    shapes |= {
        f"mtp.{name}.weight": (hidden,)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    shapes["mtp.fc.weight"] = (hidden, 2 * hidden)
    save_file(tensors | _random(shapes, seed=2, norms_at=0), model / "model.safetensors")
    text["mtp_num_hidden_layers"] = 1
    (model / "config.json").write_text(json.dumps(config))
    return model


def drafter_settings(kind, model, folder, **eagle):
    """Writes a drafter of that kind for the model. Returns the settings that choose it."""
    if kind == "mtp":
        add_mtp_head(model)
        return {}
    if kind == "eagle3":
        return {
            "speculative_config": {
                "method": kind,
                "model": str(write_eagle(model, folder, **eagle)),
            }
        }
    if "linear_attention" in (_text_config(model).get("layer_types") or ()):
        write_tiny_model(folder, vocab_size=_text_config(model)["vocab_size"] + 16)
    else:
        write_noisy_copy(model, folder)
    return {"speculative_config": {"model": str(folder)}}


def record_drafts(model, settings, **options):
    """For each draft: the true tokens before it, its own, and the logits of each of those.

    The first prompt is cut into chunks, and the second finds part of it in the prefix cache.
    """
    rng, logits, drafts, recorded = random.Random(0), [], [], []
    rig = Rig(
        model, settings=settings, prefill_tokens=19, graphs=False,
        draft_length=lambda: rng.choice([0, 2, 3, 3, 4]), **options,
    )  # fmt: skip

    def score(out, table, score=rig.drafter.score):
        score(out, table)
        logits.append(out[0].cpu().clone())

    def tokens(pending, lane, position, tokens=PendingDrafts.tokens):
        draft = tokens(pending, lane, position)
        drafts.append((position, draft, torch.stack(logits[-len(draft) :])))
        return draft

    rig.drafter.score, first = score, rng.choices(range(3, 512), k=45)
    with patch.object(PendingDrafts, "tokens", tokens):
        for prompt in (first, [*first[:37], 4, 5]):
            [choice] = rig.run(prompt, **_JOB)
            recorded += [((prompt + choice.token_ids)[:at], *rest) for at, *rest in drafts]
            drafts.clear()
    assert len(recorded) > 8
    assert rig.cache_manager.cached_tokens and rig.stepper.totals.accepted_tokens > 5
    return recorded
